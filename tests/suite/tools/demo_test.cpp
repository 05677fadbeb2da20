#include <fstream>
#include <random>

#include "support/format.hpp"
#include "support/text.hpp"
#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

// Bit by bit, so that it shares nothing with the demo's.
std::uint32_t crc32(const std::string& bytes) {
  std::uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<unsigned char>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) != 0 ? 0xedb88320 : 0);
  }
  return ~crc;
}

class DemoFiles {
 public:
  // Returns the line that the demo should print for the file.
  std::string add(const std::string& name, std::size_t bytes, const std::string& shown_as = "") {
    std::string contents(bytes, '\0');
    for (char& byte : contents) byte = static_cast<char>(random_());
    fs::create_directories(fs::path(folder / name).parent_path());
    std::ofstream(folder / name, std::ios::binary) << contents;
    return support::format("{:08x}  {}  {}\n", crc32(contents), bytes, shown_as.empty() ? name : shown_as);
  }

  TempFolder folder;

 private:
  std::minstd_rand random_;
};

Program demo(const Daemon& daemon, std::vector<std::string> arguments, Environment environment = {}) {
  arguments.insert(arguments.begin(), built("cuev-ipc-demo"));
  environment["CUEV_SOCKET"] = daemon.socket();
  return Program(arguments, environment);
}

class DemoTest : public ModeTest {
 protected:
  Program run(std::vector<std::string> arguments) {
    if (GetParam() == Mode::Host) arguments.insert(arguments.end(), {"--device", "host"});
    if (GetParam() == Mode::Counter) arguments.insert(arguments.end(), {"--kind", "counter"});
    return demo(daemon, arguments);
  }
};
CUEV_IN_EVERY_MODE(DemoTest);

TEST_P(DemoTest, PrintsEveryFilesChecksumSortedByPath) {
  DemoFiles files;
  std::string expected = files.add("-dash and space", 1);
  expected += files.add("a.txt", 1000);
  expected += files.add("a/empty", 0);
  expected += files.add("a/exactly one piece", std::size_t{4} << 20);
  expected += files.add("larger than a buffer", (std::size_t{21} << 20) + 3);
  expected += files.add("line\nbreak\x1b\xff", 7, R"(line\nbreak\x1b\xff)");
  expected += files.add("ünïcödé", 7);
  auto program = run({files.folder.path(), "--producers", "3"});
  EXPECT_EQ(program.finish(), 0) << program.err();
  EXPECT_EQ(program.out(), expected);
  EXPECT_THAT(program.err(), HasSubstr(GetParam() == Mode::Ipc ? "ipc" : "counter"));
  EXPECT_THAT(program.err(), HasSubstr(on_gpu() ? Device::ordinal(0).uuid() : "host"));
  EXPECT_THAT(program.err(), testing::AllOf(HasSubstr("MB/s"), HasSubstr("hand-off")));
}

TEST_P(DemoTest, KilledProducerIsReported) {
  auto program = run({"--kill-producer"});
  EXPECT_EQ(program.finish(), 3);
  EXPECT_THAT(program.err(), testing::ContainsRegex("PeerLost.*pid [0-9]+ \\(cuev-ipc-demo\\)"));
}

using HostDemoTest = DaemonTest;

TEST_F(HostDemoTest, WithNoGpuItSaysSoAndMovesGeneratedData) {
  auto program = demo(daemon, {}, {{"CUDA_VISIBLE_DEVICES", ""}});
  EXPECT_EQ(program.finish(), 0) << program.err();
  EXPECT_THAT(program.err(), HasSubstr("No GPU"));
  EXPECT_THAT(program.out(), testing::MatchesRegex("([0-9a-f]{8}  [0-9]+  generated/[^\n]+\n)+"));
}

TEST_F(HostDemoTest, TakesOneFileOrAnEmptyFolder) {
  DemoFiles files;
  auto nothing = demo(daemon, {files.folder.path(), "--device", "host"});
  EXPECT_EQ(nothing.finish(), 0);
  EXPECT_EQ(nothing.out(), "");
  const std::string expected = files.add("only", 9);
  auto one = demo(daemon, {files.folder / "only", "--device", "host"});
  EXPECT_EQ(one.finish(), 0);
  EXPECT_EQ(one.out(), expected);
}

TEST_F(HostDemoTest, UnreadableFileIsNamedAndTheRestArrive) {
  DemoFiles files;
  const std::string expected = files.add("good", 9);
  fs::create_symlink("/proc/self/mem", files.folder / "bad");  // fails to read even for root
  auto program = demo(daemon, {files.folder.path(), "--device", "host"});
  EXPECT_EQ(program.finish(), 1);
  EXPECT_EQ(program.out(), expected);
  EXPECT_THAT(program.err(), testing::ContainsRegex("cannot read .*bad"));
}

TEST_F(HostDemoTest, BadArgumentsAreNamed) {
  const std::vector<std::pair<std::vector<std::string>, std::string>> cases{
      {{daemon.folder() / "missing"}, "missing\": No such file"},
      {{"--producers", "0"}, "--producers"},
      {{"--device", "fast"}, "--device"},
      {{"--device", "99"}, "no GPU 99"},
      {{"--device", "host", "--kind", "ipc"}, "needs a GPU"}};
  for (const auto& [arguments, complaint] : cases) {
    auto program = demo(daemon, arguments);
    EXPECT_GT(program.finish(), 0);
    EXPECT_THAT(program.err(), HasSubstr(complaint));
    EXPECT_EQ(program.out(), "");
  }
}

}  // namespace
}  // namespace cuev::test
