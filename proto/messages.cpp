#include "proto/messages.hpp"

#include "proto/codec.hpp"

namespace cuev::proto {
namespace {

using nlohmann::json;

// Calls `visit` with the key of each field of a part of a message, to read it or to write it.
template <class Visit>
class MessageFields {
 public:
  explicit MessageFields(Visit visit) : visit_(visit) {}

  void operator()(UnknownOperation& /*none*/) const {}
  void operator()(TakeSnapshot& /*none*/) const { op("survey"); }

  void operator()(Hello& hello) const {
    op("hello");
    visit_("program", hello.program);
    visit_("domain", hello.domain);
  }

  void operator()(Create& create) const {
    op("create");
    visit_("name", create.name);
    visit_("kind", create.kind);
    visit_("gpu", create.gpu);
    visit_("bytes", create.bytes);
    visit_("recorder", create.recorder);
    visit_("keep", create.keep);
    visit_("exist_ok", create.exist_ok);
    visit_("timing", create.timing);
    visit_("self_made", create.self_made);
    visit_("for_kept", create.for_kept);
  }

  void operator()(CreateChannel& create) const {
    op("create");
    constant("kind", Kind::channel);
    visit_("name", create.name);
    visit_("keep", create.keep);
    (*this)(create.shape);
    visit_("table", create.table);
    visit_("ready", create.ready);
    visit_("buffer", create.buffer);
    visit_("has_cursors", create.has_cursors);
  }

  void operator()(CreateQueue& create) const {
    op("create_queue");
    visit_("name", create.name);
    (*this)(create.limits);
  }

  void operator()(AttachSegment& attach) const {
    op("attach_segment");
    visit_("hold", attach.queue);
    visit_("host_hold", attach.host);
    visit_("gpu_hold", attach.gpu);
    visit_("filled_hold", attach.filled);
  }

  void operator()(ExpectEnd& end) const {
    op("expect_end");
    visit_("hold", end.opening);
    visit_("pid", end.pid);
  }

  void operator()(TakeRole& role) const {
    op("take_role");
    visit_("hold", role.opening);
    visit_("consumes", role.consumes);
  }

  void operator()(OpenByName& open) const {
    op("open");
    if (open.name.empty()) constant("name", std::optional<std::string>(""));  // or it would be an open by id
    visit_("name", open.name);
    visit_("kind", open.kind);
    visit_("recorder", open.recorder);
    visit_("wait", open.wait);
    visit_("suggest", open.suggest);
  }

  void operator()(OpenById& open) const {
    op("open");
    visit_("kind", open.kind);
    visit_("recorder", open.recorder);
    visit_("table", open.table);
    visit_("object", open.object);
    visit_("token", open.token);
  }

  void operator()(JoinAsProducer& join) const {
    op("open");
    (*this)(join.channel);
    visit_("has_cursors", join.has_cursors);
    visit_("recorder", join.recorder);
    visit_("kind", join.kind);
  }

  void operator()(JoinAsConsumer& join) const {
    (*this)(join.done);
    (*this)(join.channel);
    visit_("has_cursors", join.has_cursors);
  }

  void operator()(Share& share) const {
    op("share");
    visit_("hold", share.opening);
  }

  void operator()(Revoke& revoke) const {
    op("revoke");
    visit_("table", revoke.table);
    visit_("object", revoke.object);
    visit_("token", revoke.token);
    visit_("died", revoke.died);
  }

  void operator()(Remove& remove) const {
    op("remove");
    visit_("name", remove.name);
  }

  void operator()(Close& close) const {
    op("close");
    visit_("hold", close.opening);
    visit_("linger", close.linger);
  }

  void operator()(Cancel& cancel) const {
    op("close");
    constant("cancel", true);
    visit_("hold", cancel.request);
    visit_("token", cancel.token);
  }

  void operator()(ReportBroken& report) const {
    op("broken");
    visit_("hold", report.opening);
  }

  void operator()(DescribeRole& describe) const {
    op("describe");
    (*this)(describe.channel);
    visit_("role", describe.role);
    visit_("awaited", describe.awaited);
  }

  void operator()(ReportEndSeen& report) const {
    op("saw_end");
    (*this)(report.channel);
  }

  void operator()(BreakByName& request) const {
    op("break");
    visit_("name", request.name);
    visit_("program", request.program);
  }

  void operator()(OfferGpu& offer) const {
    op("offer");
    visit_("gpu", offer.gpu);
  }

  void operator()(StandBy& standby) const {
    op("stand_by");
    visit_("domain", standby.domain);
    visit_("format", standby.format);
    visit_("table", standby.table);
  }

  void operator()(Request& request) const {
    visit_("v", request.version);
    visit_("id", request.id);
    visit_("needs", request.needs);
    visit_("has_fd", request.has_fd);
    std::visit(*this, request.operation);
  }

  void operator()(Done& /*none*/) const {}
  void operator()(TokenIssued& issued) const { visit_("token", issued.token); }
  void operator()(SegmentAttached& attached) const { visit_("place", attached.index); }
  void operator()(Exported& exported) const { visit_("handle", exported.handle.bytes); }
  void operator()(DescriptorUpdate& update) const { visit_("name", update.name); }
  void operator()(StandbyInSync& in_sync) const { visit_("table", in_sync.table); }

  void operator()(Failure& failure) const {
    visit_("error", failure.type);
    visit_("message", failure.message);
    visit_("cuda_code", failure.cuda_code);
    visit_("maker", failure.maker);
    try {
      visit_("similar_names", failure.hints.similar_names);
      visit_("saw_end", failure.hints.saw_end);
      visit_("was_lost", failure.hints.was_lost);
    } catch (const InvalidArgument&) {
      failure.hints = {};  // earlier releases accept anything under these keys
    }
  }

  void operator()(Welcome& welcome) const {
    visit_("table", welcome.table);
    visit_("client", welcome.client);
    visit_("events", welcome.layout.events);
    visit_("seats", welcome.layout.holders);
    visit_("clients", welcome.layout.clients);
    visit_("has_gates", welcome.layout.has_gates);
    visit_("wants_standby", welcome.wants_standby);
  }

  void operator()(ObjectInfo& object) const {
    visit_("object", object.id);
    visit_("name", object.name);
    visit_("kind", object.kind);
    visit_("gpu", object.gpu);
  }

  void operator()(Opened& opened) const {
    (*this)(opened.object);
    // Only when reading are the details not yet those of the kind.
    if (std::holds_alternative<EventDetails>(opened.details)) {
      if (opened.object.kind == Kind::buffer) opened.details = BufferDetails{};
      if (opened.object.kind == Kind::channel) opened.details = ChannelDetails{};
      if (opened.object.kind == Kind::queue) opened.details = QueueDetails{};
    }
    std::visit(*this, opened.details);
  }

  void operator()(EventDetails& event) const {
    visit_("slot", event.slot);
    visit_("seat", event.holder);
    visit_("base", event.base);
    visit_("timing", event.timing);
  }

  void operator()(BufferDetails& buffer) const { visit_("bytes", buffer.bytes); }

  void operator()(ChannelDetails& channel) const {
    visit_("bytes", channel.control_bytes);
    (*this)(channel.shape);
    visit_("ready", channel.ready);
    visit_("buffer", channel.buffer);
    visit_("is_early", channel.is_early);
  }

  void operator()(QueueDetails& queue) const {
    visit_("items_event", queue.items);
    visit_("room_event", queue.room);
    visit_("is_kept", queue.is_kept);
  }

  void operator()(QueueLimits& limits) const {
    visit_("max_items", limits.items);
    visit_("max_bytes", limits.bytes);
  }

  void operator()(JoinedAsProducer& joined) const {
    (*this)(joined.ready);
    visit_("expected", joined.early_openers);
  }

  void operator()(JoinedAsConsumer& joined) const {
    (*this)(joined.done);
    visit_("place", joined.index);
    visit_("others", joined.others);
  }

  void operator()(Reply& reply) const {
    visit_("id", reply.id);
    visit_("needs", reply.needs);
    visit_("has_fd", reply.has_fd);
    std::visit(*this, reply.answer);
  }

  void operator()(ChannelId& channel) const {
    visit_("table", channel.table);
    visit_("channel", channel.object);
  }

  void operator()(RingShape& shape) const {
    visit_("slots", shape.slots);
    visit_("slot_bytes", shape.slot_bytes);
    visit_("metadata_bytes", shape.metadata_bytes);
    visit_("latest", shape.latest);
  }

 private:
  // A field that the struct's type stands for.
  template <class Value>
  void constant(const char* key, Value&& value) const {
    visit_(key, value);
  }
  void op(const char* name) const { constant("op", std::string(name)); }

  Visit visit_;
};

template <class Value>
Value field_of(const json& object, const char* key) {
  Value value{};
  codec::reading_from(object)(key, value);
  return value;
}

// A known key must have its type in every message, even one that has no use for it.
template <class Value>
void check_types(const json& object, std::initializer_list<const char*> keys) {
  for (const char* key : keys) field_of<Value>(object, key);
}

void check_request_types(const json& object) {
  check_types<std::uint32_t>(object, {"v", "needs", "format"});
  check_types<std::uint64_t>(object, {"id", "bytes", "table", "object", "token", "slots", "slot_bytes",
                                      "metadata_bytes", "ready", "buffer", "channel", "hold"});
  check_types<std::string>(object, {"op", "program", "domain", "name", "kind", "gpu", "role", "awaited"});
  check_types<bool>(object, {"recorder", "keep", "exist_ok", "timing", "self_made", "has_fd", "wait",
                             "suggest", "latest", "has_cursors", "linger", "cancel"});
}

void check_reply_types(const json& object) {
  check_types<int>(object, {"cuda_code"});
  check_types<std::uint32_t>(object,
                             {"needs", "events", "seats", "clients", "slot", "seat", "expected", "place"});
  check_types<std::uint64_t>(object, {"id", "table", "client", "object", "bytes", "base", "slots",
                                      "slot_bytes", "metadata_bytes", "ready", "buffer", "others", "token"});
  check_types<std::string>(object, {"error", "message", "maker", "name", "kind", "gpu"});
  check_types<bool>(object, {"has_fd", "has_gates", "wants_standby", "timing", "latest", "is_early"});
  check_types<decltype(IpcHandle::bytes)>(object, {"handle"});
}

Operation create_or_open_in(const json& object, bool is_create) {
  if (field_of<std::uint64_t>(object, "channel") != 0)
    return is_create ? Operation(JoinAsConsumer{}) : JoinAsProducer{};
  if (is_create)
    return field_of<Kind>(object, "kind") == Kind::channel ? Operation(CreateChannel{}) : Create{};
  return object.contains("name") ? Operation(OpenByName{}) : OpenById{};
}

// An empty one of the right type. Three names each stand for several operations.
Operation operation_in(const json& object) {
  const auto op = field_of<std::string>(object, "op");
  if (op == "create" || op == "open") return create_or_open_in(object, op == "create");
  if (op == "close" && field_of<bool>(object, "cancel")) return Cancel{};
  if (op == "close") return Close{};
  if (op == "hello") return Hello{};
  if (op == "share") return Share{};
  if (op == "revoke") return Revoke{};
  if (op == "remove") return Remove{};
  if (op == "broken") return ReportBroken{};
  if (op == "describe") return DescribeRole{};
  if (op == "saw_end") return ReportEndSeen{};
  if (op == "survey") return TakeSnapshot{};
  if (op == "break") return BreakByName{};
  if (op == "offer") return OfferGpu{};
  if (op == "stand_by") return StandBy{};
  if (op == "create_queue") return CreateQueue{};
  if (op == "attach_segment") return AttachSegment{};
  if (op == "expect_end") return ExpectEnd{};
  if (op == "take_role") return TakeRole{};
  return UnknownOperation{};
}

template <class Message>
std::string encode_message(Message message) {
  json object{{"v", kVersion}};
  const MessageFields write(codec::writing_to(object));
  write(message);
  return codec::line_of(object);
}

json parse_message(std::string_view line) {
  json object = json::parse(line, nullptr, false);
  if (!object.is_object() || !object.contains("v")) {
    throw InvalidArgument("the message is not a JSON object with a version, \"v\"");
  }
  return object;
}

}  // namespace

std::string encode(const Request& request) { return encode_message(request); }
std::string encode(const Reply& reply) { return encode_message(reply); }

Request decode_request(std::string_view line) {
  const json object = parse_message(line);
  check_request_types(object);
  Request request{.operation = operation_in(object)};
  const MessageFields read(codec::reading_from(object));
  read(request);
  return request;
}

struct ReceivedReply::Fields {
  json object;
};

ReceivedReply::ReceivedReply(std::string_view line) {
  auto fields = std::make_shared<Fields>();
  fields->object = parse_message(line);
  check_reply_types(fields->object);
  id_ = field_of<std::uint64_t>(fields->object, "id");
  needs_ = field_of<std::uint32_t>(fields->object, "needs");
  has_fd_ = field_of<bool>(fields->object, "has_fd");
  failed_ = !field_of<std::string>(fields->object, "error").empty();
  fields_ = std::move(fields);
}

template <class Answer>
Answer ReceivedReply::as() const {
  Answer answer;
  const MessageFields read(codec::reading_from(fields_->object));
  read(answer);
  return answer;
}

template Done ReceivedReply::as() const;
template Failure ReceivedReply::as() const;
template Welcome ReceivedReply::as() const;
template ObjectInfo ReceivedReply::as() const;
template Opened ReceivedReply::as() const;
template JoinedAsProducer ReceivedReply::as() const;
template JoinedAsConsumer ReceivedReply::as() const;
template SegmentAttached ReceivedReply::as() const;
template TokenIssued ReceivedReply::as() const;
template Exported ReceivedReply::as() const;
template DescriptorUpdate ReceivedReply::as() const;
template StandbyInSync ReceivedReply::as() const;

void ReceivedReply::throw_if_failed() const {
  if (failed_) as<Failure>().rethrow();
}

}  // namespace cuev::proto
