#include "daemon/standby/journal.hpp"

#include <nlohmann/json.hpp>

#include "tests/harness/processes.hpp"

namespace cuev::daemon {
namespace {

class JournalTest : public testing::Test {
 protected:
  [[nodiscard]] nlohmann::json read_as_successor() const {
    nlohmann::json state;
    const Journal copy({support::UniqueFd(::dup(journal.files()[0].get())),
                        support::UniqueFd(::dup(journal.files()[1].get()))},
                       state);
    if (!state.is_null()) state.erase("epoch");
    return state;
  }

  Journal journal;
};

TEST_F(JournalTest, ASuccessorReadsTheNewestStateWithItsPatches) {
  journal.rewrite({{"old", 1}});
  journal.rewrite({{"kept", 1}, {"gone", 2}});
  journal.append({{"gone", nullptr}, {"new", 3}});
  EXPECT_EQ(read_as_successor(), nlohmann::json({{"kept", 1}, {"new", 3}}));
}

TEST_F(JournalTest, ALineThatADeathCutShortDoesNotCount) {
  journal.rewrite({{"value", 1}});
  journal.append({{"value", 2}});
  const int file = journal.files()[1].get();
  ASSERT_EQ(::ftruncate(file, ::lseek(file, 0, SEEK_END) - 1), 0);
  EXPECT_EQ(read_as_successor().at("value"), 1);
}

TEST_F(JournalTest, OneThatHasEndedLeavesNothingToTakeOver) {
  journal.rewrite({{"value", 1}});
  journal.end();
  EXPECT_TRUE(read_as_successor().is_null());
}

TEST_F(JournalTest, NoOtherProcessCanLockItWhileItHasAWriter) {
  test::in_process([&] {
    EXPECT_TRUE(Journal::has_writer(journal.files()[0].get()));
    EXPECT_FALSE(Journal::try_lock(journal.files()[0].get()));
  });
}

}  // namespace
}  // namespace cuev::daemon
