#include "bench/attach/attach.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <array>
#include <deque>
#include <fstream>
#include <memory>
#include <optional>
#include <utility>

#include "bench/attach/child.h"
#include "bench/attach/restarts.h"
#include "bench/peers/redis.h"
#include "bench/reads/rows.h"
#include "qs/attach_server.h"
#include "qs/attached_reader.h"

namespace qs::bench {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMany = 16;
constexpr size_t kCandidates = 5;
// Redis holds only so many keys, which favours it.
constexpr size_t kFewKeys = size_t{1} << 16;
using Buffer = std::array<char, kMany * 4096>;

// A replica that readers attach to.
struct Attachable {
  Attachable(Arena& arena, NodeOptions options) {
    options.attachable = true;
    node = arena.deployment().OpenReplica("replica", {.node = options});
    server = Must(AttachServer::Start({.listen = address}, *node));
  }

  const ScratchDir scratch;
  const std::string address = "unix:" + (scratch.path() / "attach").string();
  std::unique_ptr<Node> node;
  std::unique_ptr<AttachServer> server;
};

Runner AttachedGet(const AttachedReader& reader, const Keys& keys, int expected) {
  return Loop([handle = reader.handle(), &keys, expected, value = Buffer()](size_t i) mutable {
    const std::string_view key = keys[i];
    size_t size = 0;
    uint64_t index = 0;
    Expect(qs_get(handle, key.data(), key.size(), value.data(), value.size(), &size, &index) ==
           expected);
  });
}

// The conversion is timed, although a C program would have its keys in this form.
template <size_t kSize>
std::array<qs_key, kSize> GroupOf(const Keys& keys, size_t number) {
  const std::span<const std::string_view> views = keys.Group(number, kSize);
  std::array<qs_key, kSize> group;
  for (size_t i = 0; i < kSize; ++i) group[i] = {views[i].data(), views[i].size()};
  return group;
}

Runner AttachedMany(const AttachedReader& reader, const Keys& keys) {
  return Loop([handle = reader.handle(), &keys, bytes = Buffer()](size_t i) mutable {
    std::array<qs_value, kMany> values;
    size_t size = 0;
    uint64_t index = 0;
    Expect(qs_get_many(handle, GroupOf<kMany>(keys, i).data(), kMany, values.data(), bytes.data(),
                       bytes.size(), &size, &index) == QS_OK &&
           values.back().data != nullptr);
  });
}

Runner AttachedFirst(const AttachedReader& reader, const Keys& keys) {
  return Loop([handle = reader.handle(), &keys, value = Buffer()](size_t i) mutable {
    size_t position = 0;
    size_t size = 0;
    uint64_t index = 0;
    Expect(qs_get_first(handle, GroupOf<kCandidates>(keys, i).data(), kCandidates, &position,
                        value.data(), value.size(), &size, &index) == QS_FOUND &&
           position == kCandidates - 1);
  });
}

Runner GetInto(Node& node, const Keys& keys, bool present) {
  return Loop([&node, &keys, present, value = std::string()](size_t i) mutable {
    Expect(Found(node.GetInto(keys[i], value)) == present);
  });
}

Runner MultiGetInto(Node& node, const Keys& keys) {
  return Loop([&node, &keys, out = Entries()](size_t i) mutable {
    Check(node.MultiGetInto(keys.Group(i, kMany), out));
    Expect(out.entries.back().has_value());
  });
}

Runner GetFirst(Node& node, const Keys& keys) {
  return Loop([&node, &keys, value = std::string()](size_t i) mutable {
    const auto match = node.GetFirst(keys.Group(i, kCandidates), value);
    Expect(Found(match) && (*match)->position == kCandidates - 1);
  });
}

std::string WriteKeys(const fs::path& file, const Keys& keys) {
  std::ofstream lines(file);
  for (size_t i = 0; i < keys.size(); ++i) lines << keys[i] << '\n';
  Require(lines.flush().good(), "cannot write " + file.string());
  return file;
}

double ProcessFigure(pid_t pid, const char* file, std::string_view name) {
  return static_cast<double>(KernelFigureBytes(fmt::format("/proc/{}/{}", pid, file), name));
}

class Comparison {
 public:
  Comparison(const DataSet& data, const fs::path& dir, const std::string& rows)
      : data_(data), dir_(dir), arena_(data, dir, rows) {}

  void Run() {
    if (Wants("C") || Wants("LMDB") || Wants("workers") || Wants("Python")) {
      const std::unique_ptr<Attachable> replica = OpenWithRoomForAll();
      if (Wants("C")) TimeCalls(*replica, "");
      if (Wants("LMDB")) TimeLmdb(*replica);
      if (Wants("workers")) MeasureWorkers(*replica);
      if (Wants("Python")) TimePython(*replica);
    }
    if (Wants("small pages")) {
      Require(prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0) == 0, "cannot turn huge pages off");
      TimeCalls(*OpenWithRoomForAll(), ", without huge pages");
      prctl(PR_SET_THP_DISABLE, 0, 0, 0, 0);
    }
    if (Wants("disk")) TimeDisk();
    redis_.reset();
    if (Wants("restarts")) MeasureRestarts(goals_);
    table_.Print();
    goals_.Print();
  }

 private:
  bool Wants(const char* part) const { return arena_.Wants(part); }

  std::unique_ptr<Attachable> OpenWithRoomForAll() {
    auto replica = std::make_unique<Attachable>(arena_, arena_.RoomForAll());
    Require(Eventually(120, [&] { return arena_.HoldsAll(*replica->node); }),
            "the replica does not hold every value in memory");
    return replica;
  }

  Redis& redis() {
    if (redis_) return *redis_;
    redis_.emplace(scratch_.path() / "redis");
    redis_->UseUnixSocket();
    const Lmdb::Transaction read = arena_.lmdb().BeginRead();
    Batch batch;
    std::string value;
    for (size_t i = 0; i < few_.size(); ++i) {
      Expect(read.Copy(few_[i], value));
      batch.Put(few_[i], value);
    }
    redis_->Write(batch);
    return *redis_;
  }

  // `goal` is how many times the peer's speed the attached read aims for.
  void Time(const std::string& name, const Runner& attached, const char* peer_name,
            const Runner& peer, double goal) {
    const std::vector<double> ns = Race({attached, peer}, {});
    const double speedup = ns[1] / ns[0];
    table_.Add({name, Figure(ns[0]), peer_name, Figure(ns[1]),
                fmt::format("{0}{1}{0}", speedup < goal ? "**" : "", Figure(speedup)),
                goal > 0 ? fmt::format("{:.3g}", goal) : ""});
  }

  void TimeCalls(const Attachable& replica, const std::string& suffix) {
    constexpr double kGoal = 1 / 1.25;
    const Keys candidates(DataSet::kStreamKeys, [&](size_t i) {
      return std::string(i % kCandidates == kCandidates - 1 ? any_[i / kCandidates] : absent_[i]);
    });
    const Child child([&](const Line& line) {
      const AttachedReader reader(replica.address);
      const std::vector<Runner> runners = {
          AttachedGet(reader, absent_, QS_ABSENT), AttachedGet(reader, any_, QS_FOUND),
          AttachedMany(reader, any_), AttachedFirst(reader, candidates)};
      // These map the pages, as loading them did for the node.
      runners[0](0, absent_.size());
      runners[1](0, any_.size());
      ServeRunners(line, runners);
    });
    Node& node = *replica.node;
    Time("`qs_get`, absent" + suffix, child.runner(0), "`GetInto` in the node",
         GetInto(node, absent_, false), kGoal);
    Time("`qs_get`, any present key" + suffix, child.runner(1), "`GetInto` in the node",
         GetInto(node, any_, true), kGoal);
    Time(fmt::format("`qs_get_many`, {} present keys{}", kMany, suffix), child.runner(2),
         "`MultiGetInto` in the node", MultiGetInto(node, any_), 0);
    Time(fmt::format("`qs_get_first` of {}, the last present{}", kCandidates, suffix),
         child.runner(3), "`GetFirst` in the node", GetFirst(node, candidates), 0);
  }

  void TimeLmdb(const Attachable& replica) {
    const Child child([&](const Line& line) {
      const AttachedReader reader(replica.address);
      const Runner attached = AttachedGet(reader, any_, QS_FOUND);
      attached(0, any_.size());
      const Lmdb lmdb(dir_ / "lmdb");
      lmdb.MapEveryPage();
      ServeRunners(line,
                   {attached, Loop([this, read = lmdb.BeginRead(), value = std::string()](
                                       size_t i) mutable { Expect(read.Copy(any_[i], value)); })});
    });
    Time("`qs_get`, any present key", child.runner(0), "LMDB in that process", child.runner(1),
         arena_.large() ? 3 : 0);
  }

  // Each worker reads keys from all over the table. What it had before it attached is not counted.
  void MeasureWorkers(const Attachable& replica) {
    constexpr int kWorkers = 8;
    constexpr double kMebibyte = 1 << 20;
    const auto own_bytes = [] {
      return std::array{ProcessFigure(getpid(), "smaps_rollup", "Private_Clean") +
                            ProcessFigure(getpid(), "smaps_rollup", "Private_Dirty"),
                        ProcessFigure(getpid(), "status", "VmPTE")};
    };
    const double alone = ProcessFigure(getpid(), "smaps_rollup", "Pss_Shmem");
    std::deque<Child> workers;
    for (int i = 0; i < kWorkers; ++i) {
      workers.emplace_back([&](const Line& line) {
        line.Receive<char>();
        const auto before = own_bytes();
        const AttachedReader reader(replica.address);
        AttachedMany(reader, any_)(0, std::min(any_.size(), 8 * data_.size) / kMany);
        AttachedGet(reader, absent_, QS_ABSENT)(0, kFewKeys);
        const auto after = own_bytes();
        line.Send(std::array{after[0] - before[0], after[1] - before[1]});
        line.Receive<char>();
      });
    }
    std::array<double, 2> most = {};
    for (const Child& worker : workers) worker.line().Send('.');
    for (const Child& worker : workers) {
      const auto grown = worker.line().Receive<std::array<double, 2>>();
      most = {std::max(most[0], grown[0]), std::max(most[1], grown[1])};
    }
    // Each page is divided among the processes that map it, so the sum counts it once.
    double together = ProcessFigure(getpid(), "smaps_rollup", "Pss_Shmem");
    for (const Child& worker : workers) {
      together += ProcessFigure(worker.pid(), "smaps_rollup", "Pss_Shmem");
    }
    goals_.AtMost("eight workers: most MiB of private memory; with page tables", 2,
                  {most[0] / kMebibyte, (most[0] + most[1]) / kMebibyte});
    goals_.AtMost(fmt::format("eight workers: copies of the node's {} MiB of tables",
                              Figure(alone / kMebibyte)),
                  1.05, {together / alone});
  }

  void TimePython(const Attachable& replica) {
    std::vector<std::string> command = {"python3",
                                        "-B",
                                        std::string(QS_BENCH_SOURCE_DIR) + "/attach/python_get.py",
                                        replica.address,
                                        dir_ / "lmdb",
                                        redis().unix_socket(),
                                        WriteKeys(scratch_.path() / "absent", absent_),
                                        WriteKeys(scratch_.path() / "present", any_),
                                        WriteKeys(scratch_.path() / "few", few_)};
    const Child child([&](const Line& line) {
      std::vector<char*> words(command.size() + 1);
      for (size_t i = 0; i < command.size(); ++i) words[i] = command[i].data();
      dup2(line.socket.get(), STDIN_FILENO);
      execvp(words[0], words.data());
      Require(false, "python3 is not on the PATH");
    });
    for (const size_t first : {0, 3}) {
      const std::string name = first == 0 ? "Python `get`, absent" : "Python `get`, present";
      Time(name, child.runner(first), "py-lmdb", child.runner(first + 1), 2);
      Time(name, child.runner(first), "redis-py on a unix socket", child.runner(first + 2), 50);
    }
  }

  // With no hot table, every read of a present key goes to the node's files.
  void TimeDisk() {
    Redis& peer = redis();
    const Attachable replica(arena_, {.hot_table_bytes = 0});
    const Child child([&](const Line& line) {
      const AttachedReader reader(replica.address);
      ServeRunners(line, {AttachedGet(reader, any_, QS_FOUND)});
    });
    Time("`qs_get` that the node answers from disk", child.runner(0), "Redis on a unix socket",
         Loop([&](size_t i) { Expect(peer.Contains(few_[i])); }), 1);
  }

  const DataSet& data_;
  const fs::path dir_;
  const ScratchDir scratch_;
  Arena arena_;
  const Keys any_ = PresentKeys(data_, data_.size);
  const Keys few_ = PresentKeys(data_, data_.size, kFewKeys);
  const Keys absent_{DataSet::kStreamKeys, data_.absent};
  std::optional<Redis> redis_;
  Table table_{{"", "attached, ns", "peer", "its ns", "times its speed", "goal"}};
  Goals goals_;
};

}  // namespace

void CompareAttached(const DataSet& data, const fs::path& dir, const std::string& rows) {
  Comparison(data, dir / ("reads-" + data.name), rows).Run();
}

}  // namespace qs::bench
