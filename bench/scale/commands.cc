#include "bench/scale/commands.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "bench/support/measure.h"
#include "bench/support/process.h"
#include "bench/support/served.h"
#include "bench/support/table.h"
#include "fmt/core.h"

namespace qs::bench {
namespace {

namespace fs = std::filesystem;

// The work that a command has to do: the same at any size, or in proportion to the size.
enum class Job : uint8_t { kFixed, kLinear };
using enum Job;

struct Timing {
  std::string command;
  Job job;
  double seconds;
};

// For every so many keys there is one file in a tree, and one small write in the log.
constexpr size_t kKeysPerFile = 10;
constexpr size_t kKeysPerWrite = 100;

// Runs commands at one size. In a command, "@" stands for the scratch folder.
class Trial {
 public:
  explicit Trial(size_t keys) : keys_(keys) {}

  std::vector<Timing> Run() {
    WriteInputs();
    RunReaders();
    RunOnDirectory();
    RunOnServer();
    return timings_;
  }

 private:
  // Consecutive numbers give keys that are far apart, so that no input is sorted.
  static std::string Key(size_t number) {
    return fmt::format("k{:08x}", static_cast<uint32_t>(number * 2654435761U));
  }

  // In `pattern`, {0} is a key, {1} its value, and {2} and {3} are those two in base64.
  void WriteFile(const std::string& name, std::string_view head, std::string_view pattern,
                 std::string_view between, std::string_view tail) const {
    std::ofstream file(scratch_.path() / name);
    file << head;
    for (size_t i = 0; i < keys_; ++i) {
      const std::string value = fmt::format("value-{:040}", i);
      file << (i == 0 ? "" : between)
           << fmt::format(fmt::runtime(pattern), Key(i), value, absl::Base64Escape(Key(i)),
                          absl::Base64Escape(value));
    }
    Require(static_cast<bool>(file << tail << '\n'), "cannot write " + name);
  }

  void WriteInputs() const {
    constexpr std::string_view kRecord = R"({{"key":"{0}","value":"{1}"}})";
    WriteFile("a.jsonl", "", kRecord, "\n", "");
    WriteFile("changed.jsonl", "", R"({{"key":"{0}","value":"new {1}"}})", "\n", "");
    WriteFile("a.csv", "key,value\n", "{0},{1}", "\n", "");
    WriteFile("a.list", "", "{0}", "\n", "");
    WriteFile("a.hosts", "", "0.0.0.0 {0}", "\n", "");
    WriteFile("a.env", "", "{0}={1}", "\n", "");
    WriteFile("a.yaml", "", "{0}: {1}", "\n", "");
    WriteFile("object.json", "{\n", R"("{0}":"{1}")", ",\n", "}");
    WriteFile("array.json", "[", kRecord, ",", "]");
    WriteFile("consul.json", "[", R"({{"key":"{0}","flags":0,"value":"{3}"}})", ",\n", "]");
    WriteFile("etcd.json", R"({"header":{"cluster_id":1},"kvs":[)",
              R"({{"key":"{2}","value":"{3}"}})", ",", "]}");
    fs::create_directory(scratch_.path() / "tree");
    for (size_t i = 0; i < keys_ / kKeysPerFile; ++i)
      std::ofstream(scratch_.path() / "tree" / Key(i)) << i;
  }

  std::vector<std::string> Words(const std::string& command) const {
    std::vector<std::string> words = absl::StrSplit("qs " + command, ' ');
    for (std::string& word : words) {
      word = absl::StrReplaceAll(word, {{"@", scratch_.path().string() + "/"}});
    }
    words.insert(words.end(), target_.begin(), target_.end());
    return words;
  }

  // A fixed job is over in milliseconds, so unless it `writes` it gets the best of three runs.
  void Time(const std::string& command, Job job, bool writes = false) {
    const fs::path log = scratch_.path() / "output";
    double best = INFINITY;
    for (int run = 0; run < (job == kFixed && !writes ? 3 : 1); ++run) {
      fs::remove(log);
      const Stopwatch watch;
      Process process(Words(command), log);
      const int code = process.Wait();
      best = std::min(best, watch.seconds());
      // A diff exits with 1. For any other code this throws, with the output.
      if (code != (command.starts_with("diff") ? 1 : 0)) process.RequireRunning();
    }
    Record(command, job, best);
  }

  void Record(const std::string& command, Job job, double seconds) {
    const std::string where = target_.empty() ? "" : " " + target_[0];
    timings_.push_back({absl::StrReplaceAll(command, {{"@", ""}}) + where, job, seconds});
  }

  void RunReaders() {
    for (const char* file : {"a.jsonl", "a.csv", "a.list", "a.hosts", "a.env", "a.yaml",
                             "object.json", "array.json", "consul.json", "etcd.json", "tree"}) {
      Time(fmt::format("import @{} --dry-run --dir @root", file), kLinear);
    }
    Time("working-set @a.list", kLinear);
  }

  void RunFixedJobs() {
    Time("put small/a 1", kFixed, /*writes=*/true);
    for (const char* command :
         {"get small/a", "get small/a --at 0s", "first none small/a", "scan --limit 10",
          "history small/a", "log --limit 1", "status", "export small/"}) {
      Time(command, kFixed);
    }
    Time("import @one.list --sync small/ --max-delete 1", kFixed, /*writes=*/true);
    Time("del --prefix small/", kFixed, /*writes=*/true);
    Time("del " + Key(0), kFixed, /*writes=*/true);
  }

  void RunLinearJobs() {
    for (const char* command : {"scan", "export", "export --format csv", "verify", "log --limit 0",
                                "log k --author nobody", "diff 1"}) {
      Time(command, kLinear);
    }
  }

  void RunOnDirectory() {
    std::ofstream(scratch_.path() / "one.list") << "small/b\n";
    target_ = {"--dir", scratch_.path() / "root"};
    Time("init", kFixed, /*writes=*/true);
    Time("import @a.jsonl", kLinear);
    Time("import @a.jsonl --sync k", kLinear);
    Time("import @changed.jsonl --sync k", kLinear);
    Time("watch k", kLinear);
    RunLinearJobs();
    Time("revert 2", kLinear);
    Time("backup @backup", kLinear);
    RunFixedJobs();
    target_ = {"--dir", scratch_.path() / "restored"};
    for (const char* command : {"restore @backup", "promote", "repair"}) Time(command, kLinear);
  }

  void RunOnServer() {
    Served root(scratch_.path(), Role::kRoot, {});
    target_ = {"--server", root.address(), "--token-file", root.security().token_file};
    for (size_t i = 0; i < keys_ / kKeysPerWrite; ++i) {
      Must(root.client().Write(Batch().Put("counter", std::to_string(i))));
    }
    Time("history counter", kLinear);
    Time("import @changed.jsonl", kLinear);
    RunLinearJobs();
    Time("import @a.jsonl --sync k", kLinear);
    Time("backup @remote-backup", kLinear);
    Time("topology", kFixed);
    RunFixedJobs();
    Time("import @tree --prefix files/", kLinear);
    Time("export files/ --to-dir @files", kLinear);
    TimeMirroredChange(root.client());
    Time("del --prefix k --max-delete 100%", kLinear);
  }

  void TimeMirroredChange(Client& root) {
    const std::string command = "export files/ --to-dir @files --watch";
    Process mirror(Words(command), scratch_.path() / "mirror.log");
    double best = INFINITY;
    // The first two changes wait for the mirror's two sets of files to be made.
    for (int change = 0; change < 5; ++change) {
      const std::string name = fmt::format("files/new-{}", change);
      const Stopwatch watch;
      Must(root.Write(Batch().Put(name, "")));
      while (!Eventually(1, [&] { return fs::exists(scratch_.path() / name); }))
        mirror.RequireRunning();
      best = std::min(best, watch.seconds());
    }
    Record("one change in " + command, kFixed, best);
  }

  size_t keys_;
  ScratchDir scratch_;
  std::vector<std::string> target_;  // The flags that name the database.
  std::vector<Timing> timings_;
};

}  // namespace

void TimeCommands(size_t keys) {
  Require(keys >= kKeysPerWrite, fmt::format("use at least {} keys", kKeysPerWrite));
  const std::vector<Timing> small = Trial(keys).Run();
  const std::vector<Timing> large = Trial(10 * keys).Run();
  Table table({"command", fmt::format("ms for {} keys", Figure(keys)),
               fmt::format("ms for {}", Figure(10 * keys)), "ratio", "the job's", ""});
  for (size_t i = 0; i < small.size(); ++i) {
    const double ratio = Ratio(large[i].seconds, small[i].seconds);
    const bool fixed = small[i].job == kFixed;
    table.Add({fmt::format("`{}`", small[i].command), Figure(small[i].seconds * 1000),
               Figure(large[i].seconds * 1000), Figure(ratio), fixed ? "1" : "10",
               ratio > (fixed ? 2 : 15) ? "grows too fast" : ""});
  }
  table.Print();
}

}  // namespace qs::bench
