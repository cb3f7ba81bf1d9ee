// The campaign: a workload, and one fault after another. docs/testing.md describes it.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <deque>
#include <exception>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/time/clock.h"
#include "lib/util/status.h"
#include "tests/campaign/etcd_fleet.h"
#include "tests/campaign/local_host.h"
#include "tests/campaign/process_host.h"
#include "tests/campaign/workload.h"
#include "tests/support/status.h"

ABSL_FLAG(uint64_t, seed, 1, "Chooses the writes, reads and faults");
ABSL_FLAG(uint64_t, faults, 60, "The faults to inject in Campaigns.InProcess");
ABSL_FLAG(uint64_t, etcd_faults, 29, "The faults to inject in OnEtcd.Campaign");
ABSL_FLAG(uint64_t, kills, 8, "The SIGKILLs to send in Campaigns.RealProcesses");
ABSL_FLAG(uint64_t, reads, 0, "Go on until at least this many reads have been checked");
ABSL_FLAG(std::string, favour, "", "A fault, such as \"full disk\", to make the most frequent");
ABSL_FLAG(bool, trace, false, "Print each fault as it begins and ends");

namespace qs::campaign {
namespace {

using test::Must;

class Campaign {
 public:
  // A fault begins about once every `pace`, and lasts for a few times that.
  Campaign(Fleet& fleet, uint64_t seed, absl::Duration pace)
      : fleet_(fleet), pace_(pace), faults_(fleet.Faults()), dice_(seed), workload_(fleet, seed) {
    for (Fault& fault : faults_) {
      if (fault.name == absl::GetFlag(FLAGS_favour)) fault.weight = 100;
    }
  }

  // Until `count` faults called `name`, or of any name if that is empty, have been injected.
  void Run(const std::string& name, uint64_t count) {
    constexpr uint64_t kFaultsPerRespite = 10;
    constexpr uint64_t kFaultsPerRound = 100;
    const auto done = [&] {
      return (name.empty() ? total_ : injected_[name]) >= count &&
             workload_.tally().reads().answered >= absl::GetFlag(FLAGS_reads);
    };
    Converge();
    Respite();
    // Every kind comes up once, however short the run.
    for (const Fault& fault : faults_) Inject(fault);
    while (!done()) {
      Inject(dice_.Weighted(faults_));
      if (total_ % kFaultsPerRespite == 0) Respite();
      if (total_ % kFaultsPerRound == 0) Converge();
    }
    Converge();
    const absl::Status enough = workload_.AwaitEnough();
    for (const std::unique_ptr<Host>& host : fleet_.hosts()) host->Stop();
    Must(workload_.verdict());
    Print();
    Must(enough);
  }

  // What the checker found, which is often the cause of a later step's failure.
  absl::Status verdict() const { return workload_.verdict(); }

 private:
  struct Active {
    const Host* host;  // Null if the fault spares it.
    std::string what;
    Fault::Heal heal;
    uint64_t until;  // Counted in faults, so that a seed gives the same order on any machine.
  };

  void Inject(const Fault& fault) {
    constexpr int kTries = 20;
    KeepAlive();
    HealUpTo(fault.alone ? UINT64_MAX : total_);
    for (int tries = 0; tries < kTries; ++tries) {
      Host& host = *dice_.Pick(fleet_.hosts());
      if (std::any_of(active_.begin(), active_.end(), [&](auto& a) { return a.host == &host; })) {
        continue;
      }
      const std::string what = fault.spares_host ? fault.name : fault.name + " " + host.name();
      Trace(what);
      Dice dice(dice_.Next());
      Fault::Heal heal = fault.inject(host, dice);
      if (heal == nullptr) continue;
      ++injected_[fault.name];
      active_.push_back({fault.spares_host ? nullptr : &host, what, std::move(heal),
                         ++total_ + dice_.Below(dice_.OneIn(8) ? 10 : 3)});
      break;
    }
    absl::SleepFor(pace_ * dice_.Between(0, 200) / 100);
    Must(workload_.verdict());
  }

  void HealUpTo(uint64_t count) {
    std::erase_if(active_, [&](const Active& active) {
      if (active.until > count) return false;
      Trace("heal " + active.what);
      active.heal();
      return true;
    });
  }

  // However slow the machine, the faults must not leave it only errors to check.
  void Respite() {
    KeepAlive();
    HealUpTo(UINT64_MAX);
    Must(workload_.AwaitProgress());
  }

  void Converge() {
    KeepAlive();
    HealUpTo(UINT64_MAX);
    Trace("converge");
    Must(workload_.Converge());
    ++convergences_;
  }

  // A step that hangs ends the program.
  static void KeepAlive() { alarm(200); }

  void Trace(const std::string& what) const {
    if (!absl::GetFlag(FLAGS_trace)) return;
    fmt::print(stderr, "{:8.3f} {}, at {}\n", absl::ToDoubleSeconds(start_.elapsed()), what,
               ToString(fleet_.history().committed()));
  }

  void Print() const {
    const Tally tally = workload_.tally();
    std::map<std::string, uint64_t> totals;
    for (const std::unique_ptr<Host>& host : fleet_.hosts()) {
      for (const auto& [name, count] : host->totals()) totals[name] += count;
    }
    fmt::print("{} reads checked, of {} keys; {} more returned errors\n", tally.reads().answered,
               tally.keys, tally.reads().failed);
    for (const auto& [call, reads] : tally.by_call) {
      fmt::print("  {} {}, {} errors\n", reads.answered, call, reads.failed);
    }
    fmt::print("{} faults\n", total_);
    for (const auto& [name, count] : injected_) fmt::print("  {} {}\n", count, name);
    fmt::print("{} writes acknowledged\n{} watched batches, {} resets\n{} convergences\n",
               tally.writes, tally.watch_batches, tally.watch_resets, convergences_);
    for (const auto& [name, count] : totals) fmt::print("{} {}\n", count, name);
  }

  Fleet& fleet_;
  const absl::Duration pace_;
  const internal::Deadline start_ = internal::Deadline::Now();
  std::vector<Fault> faults_;
  Dice dice_;
  std::deque<Active> active_;
  std::map<std::string, uint64_t> injected_;
  uint64_t total_ = 0;
  uint64_t convergences_ = 0;
  Workload workload_;
};

// The seed is printed first, so that an abort or a hang leaves it behind too.
uint64_t AnnounceSeed() {
  fmt::print(stderr, "--seed={}\n", absl::GetFlag(FLAGS_seed));
  return absl::GetFlag(FLAGS_seed);
}

void RunCampaign(Fleet& fleet, absl::Duration pace, const std::string& fault, uint64_t count) {
  Campaign campaign(fleet, absl::GetFlag(FLAGS_seed), pace);
  try {
    campaign.Run(fault, count);
  } catch (const std::exception& failure) {
    ADD_FAILURE() << "with --seed=" << absl::GetFlag(FLAGS_seed) << ": " << failure.what()
                  << "\nthe checker's verdict: " << campaign.verdict();
  }
  alarm(0);
}

TEST(Campaigns, InProcess) {
  History history(AnnounceSeed());
  LocalFleet fleet(history, Topology());
  RunCampaign(fleet, absl::Milliseconds(70), "", absl::GetFlag(FLAGS_faults));
}

TEST(Campaigns, RealProcesses) {
  History history(AnnounceSeed());
  ProcessFleet fleet(history);
  RunCampaign(fleet, absl::Milliseconds(250), "SIGKILL", absl::GetFlag(FLAGS_kills));
}

using OnEtcd = test::NeedsEtcd;

TEST_F(OnEtcd, Campaign) {
  History history(AnnounceSeed());
  EtcdFleet fleet(history);
  RunCampaign(fleet, absl::Milliseconds(200), "", absl::GetFlag(FLAGS_etcd_faults));
}

}  // namespace
}  // namespace qs::campaign

int main(int argc, char** argv) {
  if (argc > 1 && std::string_view(argv[1]) == qs::campaign::kNodeCommand) {
    return qs::campaign::RunNodeProcess({argv + 2, argv + argc});
  }
  if (argc > 1 && std::string_view(argv[1]) == qs::campaign::kReaderCommand) {
    return qs::campaign::RunReaderProcess({argv + 2, argv + argc});
  }
  testing::InitGoogleMock(&argc, argv);
  absl::ParseCommandLine(argc, argv);
  return RUN_ALL_TESTS();
}
