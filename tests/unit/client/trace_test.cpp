#include <cuev/trace.hpp>
#include <filesystem>

#include "client/trace/trace_callbacks.hpp"
#include "client/trace/trace_scope.hpp"
#include "tests/harness/processes.hpp"

namespace cuev::test {
namespace {

TEST(TraceDeferralTest, EntriesWaitForTheOutermostOneAndKeepTheirNames) {
  std::vector<std::string> names;
  const auto subscription = on_trace([&](const TraceEntry& entry) { names.emplace_back(entry.name); });
  {
    const detail::TraceDeferral outer;
    for (const std::string name : {"first", "second"}) {
      const detail::TraceDeferral inner;
      detail::emit({.action = TraceAction::record, .event = 1, .name = name, .stream = {}, .ticket = {}});
    }
    EXPECT_THAT(names, testing::IsEmpty());
  }
  EXPECT_THAT(names, testing::ElementsAre("first", "second"));
}

TEST(TraceScopeTest, WritesItsOutcomeToTheFileOfItsOwnProcess) {
  const TempFolder folder;
  const std::string name = "ready";
  EXPECT_FALSE(detail::TraceSinks(1, 2, name).present);
  in_process([&] {
    apply({{"CUEV_TRACE", folder.path()}});
    const detail::TraceSinks sinks(1, 2, name);
    detail::TraceScope(sinks, detail::TraceScope::Kind::record, "record", 0).succeed(7);
  });
  const std::filesystem::directory_iterator file(folder.path());
  ASSERT_NE(file, std::filesystem::directory_iterator());
  EXPECT_THAT(read_file(file->path()),
              testing::AllOf(testing::HasSubstr(R"("name":"ready")"), testing::HasSubstr(R"("ok":true)"),
                             testing::HasSubstr(R"("ticket":7)")));
}

}  // namespace
}  // namespace cuev::test
