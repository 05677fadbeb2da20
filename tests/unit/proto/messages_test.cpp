#include "proto/messages.hpp"

#include <nlohmann/json.hpp>

#include "tests/harness/processes.hpp"

namespace cuev::proto {
namespace {

// Other releases send and read these very keys.
template <class Wanted>
void expect_request_is(const Wanted& operation, const std::string& fields) {
  const std::string line = R"({"v":2,"id":9,)" + fields + '}';
  EXPECT_EQ(nlohmann::json::parse(encode(Request{9, operation})), nlohmann::json::parse(line));
  const Request decoded = decode_request(line);
  EXPECT_NE(decoded.get_if<Wanted>(), nullptr) << line;
  EXPECT_EQ(encode(decoded), encode(Request{9, operation}));
}

template <class Answer>
void expect_reply_is(const Answer& answer, const std::string& fields) {
  const std::string line = R"({"v":2,"id":9,)" + fields + '}';
  EXPECT_EQ(nlohmann::json::parse(encode(Reply{9, answer})), nlohmann::json::parse(line));
  EXPECT_EQ(encode(Reply{9, ReceivedReply(line).as<Answer>()}), encode(Reply{9, answer}));
}

TEST(MessageKeysTest, EachOperationHasItsReleasedKeys) {
  expect_request_is(Hello{"p", "d"}, R"("op":"hello","program":"p","domain":"d")");
  expect_request_is(Create{"n", Kind::buffer, "g", 8, true, true, true, true, true, true},
                    R"("op":"create","name":"n","kind":"buffer","gpu":"g","bytes":8,"recorder":true,)"
                    R"("keep":true,"exist_ok":true,"timing":true,"self_made":true,"for_kept":true)");
  expect_request_is(CreateChannel{"n", true, {1, 2, 3, true}, 4, 5, 6, true},
                    R"("op":"create","kind":"channel","name":"n","keep":true,"slots":1,"slot_bytes":2,)"
                    R"("metadata_bytes":3,"latest":true,"table":4,"ready":5,"buffer":6,"has_cursors":true)");
  expect_request_is(OpenByName{"n", Kind::ipc, true, true, true},
                    R"("op":"open","name":"n","kind":"ipc","recorder":true,"wait":true,"suggest":true)");
  expect_request_is(OpenByName{}, R"("op":"open","name":"")");
  expect_request_is(OpenById{Kind::ipc, true, 1, 2, 3},
                    R"("op":"open","kind":"ipc","recorder":true,"table":1,"object":2,"token":3)");
  expect_request_is(JoinAsProducer{{1, 2}, true, true},
                    R"("op":"open","table":1,"channel":2,"has_cursors":true,"recorder":true)");
  expect_request_is(JoinAsConsumer{{1, 2}, true, {.kind = Kind::counter}},
                    R"("op":"create","table":1,"channel":2,"has_cursors":true,"kind":"counter")");
  expect_request_is(Share{1}, R"("op":"share","hold":1)");
  expect_request_is(ExpectEnd{1, 2}, R"("op":"expect_end","hold":1,"pid":2)");
  expect_request_is(Remove{"n"}, R"("op":"remove","name":"n")");
  expect_request_is(Close{1, true}, R"("op":"close","hold":1,"linger":true)");
  expect_request_is(Cancel{1, 2}, R"("op":"close","hold":1,"token":2,"cancel":true)");
  expect_request_is(ReportBroken{1}, R"("op":"broken","hold":1)");
  expect_request_is(DescribeRole{{1, 2}, "r", "a"},
                    R"("op":"describe","table":1,"channel":2,"role":"r","awaited":"a")");
  expect_request_is(ReportEndSeen{{1, 2}}, R"("op":"saw_end","table":1,"channel":2)");
  expect_request_is(TakeSnapshot{}, R"("op":"survey")");
  expect_request_is(BreakByName{"n", "p"}, R"("op":"break","name":"n","program":"p")");
  expect_request_is(OfferGpu{"g"}, R"("op":"offer","gpu":"g")");
  expect_request_is(StandBy{"d", 1, 2}, R"("op":"stand_by","domain":"d","format":1,"table":2)");
}

TEST(MessageKeysTest, EachAnswerHasItsReleasedKeys) {
  const Opened event{{1, "n", Kind::ipc, "g"}, EventDetails{2, 3, 4, true}};
  const std::string fields =
      R"("object":1,"name":"n","kind":"ipc","gpu":"g","slot":2,"seat":3,"base":4,"timing":true)";
  expect_reply_is(event, fields);
  expect_reply_is(JoinedAsProducer{event, 5}, fields + R"(,"expected":5)");
  expect_reply_is(JoinedAsConsumer{event, 5, 6}, fields + R"(,"place":5,"others":6)");
  expect_reply_is(Opened{{.kind = Kind::buffer}, BufferDetails{8}}, R"("kind":"buffer","bytes":8)");
  expect_reply_is(Opened{{.kind = Kind::channel}, ChannelDetails{8, {1, 2, 3, true}, 4, 5, true}},
                  R"("kind":"channel","bytes":8,"slots":1,"slot_bytes":2,"metadata_bytes":3,"latest":true,)"
                  R"("ready":4,"buffer":5,"is_early":true)");
  expect_reply_is(
      Welcome{1, 2, {3, 4, 5, true}, true},
      R"("table":1,"client":2,"events":3,"seats":4,"clients":5,"has_gates":true,"wants_standby":true)");
  expect_reply_is(TokenIssued{1}, R"("token":1)");
  expect_reply_is(DescriptorUpdate{"n"}, R"("name":"n")");
  expect_reply_is(StandbyInSync{1}, R"("table":1)");
  expect_reply_is(Failure{"cuda", "m", 1, Maker::helper},
                  R"("error":"cuda","message":"m","cuda_code":1,"maker":"helper")");
}

// Released clients send and read these very bytes, but for the version, which no released daemon looks at.
TEST(MessagesTest, WireFormatIsFixed) {
  EXPECT_EQ(encode(Request{2, Create{.name = "a", .kind = Kind::ipc, .keep = true}}),
            R"({"id":2,"keep":true,"kind":"ipc","name":"a","op":"create","v":2})"
            "\n");
  const ReceivedReply reply(R"({"v":9,"id":2,"slot":5,"base":18446744073709551615,"new":{}})");
  const auto event = std::get<EventDetails>(reply.as<Opened>().details);
  EXPECT_EQ(event.slot, 5);
  EXPECT_EQ(event.base, UINT64_MAX);
}

TEST(MessagesTest, MalformedMessagesAreRefused) {
  for (const char* line : {"", "[]", "{}", R"({"v":1,"id":-1})", R"({"v":1,"id":1.5})", R"({"v":1,"name":3})",
                           R"({"v":1,"keep":"yes"})"}) {
    EXPECT_THROW(decode_request(line), InvalidArgument) << line;
  }
}

TEST(MessageKeysTest, AKnownKeyMustHaveItsTypeEvenWhereItIsNotUsed) {
  EXPECT_THROW(decode_request(R"({"v":1,"op":"share","slots":"two"})"), InvalidArgument);
  EXPECT_THROW(ReceivedReply(R"({"v":1,"error":"closed","seat":4294967296})").throw_if_failed(),
               InvalidArgument);
  EXPECT_THROW(ReceivedReply(R"({"v":1,"error":"not_found","similar_names":5})").throw_if_failed(), NotFound);
}

TEST(MessageKeysTest, HintsAboutAMissingNameCrossTheSocketAsFields) {
  const ReceivedReply reply(encode(failure(1, NameNotFound("missing", {{"a;b", "c"}}))));
  const auto text_of = [](const NameNotFound& error) { return error.hints().text(); };
  EXPECT_THAT([&] { reply.throw_if_failed(); },
              testing::Throws<NameNotFound>(testing::ResultOf(text_of, R"(; did you mean "a;b" or "c"?)")));
}

}  // namespace
}  // namespace cuev::proto
