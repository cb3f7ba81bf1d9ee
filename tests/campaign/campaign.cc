#include "tests/campaign/campaign.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <deque>
#include <exception>

#include "absl/flags/flag.h"
#include "absl/time/clock.h"
#include "lib/util/status.h"
#include "tests/campaign/starvation.h"
#include "tests/campaign/workload.h"
#include "tests/support/status.h"

ABSL_FLAG(uint64_t, seed, 2, "Chooses the fleet, the data, the writes, the reads and the faults");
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
      injected_[fault.name] = 0;
      if (fault.name == absl::GetFlag(FLAGS_favour)) fault.weight = 100;
    }
  }

  // Until `count` faults called `name`, or of any name if that is empty, have been injected.
  void Run(const std::string& name, uint64_t count) {
    constexpr uint64_t kFaultsPerRespite = 20;
    constexpr uint64_t kFaultsPerRound = 100;
    constexpr int kLastRespites = 10;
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
    // The reads that failed must be made up for, which takes a slow machine longer than one wait.
    for (int i = 0; i < kLastRespites && !workload_.tally().CheckEnough().ok(); ++i) Respite();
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
    constexpr uint64_t kQuickReadsPerFault = 36'000;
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
      workload_.SetQuickReads((total_ + 1) * kQuickReadsPerFault);
      active_.push_back({fault.spares_host ? nullptr : &host, what, std::move(heal),
                         ++total_ + dice_.Below(dice_.OneIn(8) ? 10 : 3)});
      break;
    }
    if (dice_.OneIn(2) && PauseAtATestPoint(dice_.Next())) ++pauses_;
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
    const auto print = [](const char* kind, std::string_view name, uint64_t count) {
      fmt::print("{}\t{}\t{}\n", kind, name, count);
    };
    const Tally tally = workload_.tally();
    print("total", "reads checked", tally.reads().answered);
    print("total", "keys in those reads", tally.keys);
    print("total", "reads that returned an error", tally.reads().failed);
    print("total", "writes acknowledged", tally.writes);
    print("total", "watched batches", tally.watch_batches);
    print("total", "faults", total_);
    print("total", "pauses set", pauses_);
    print("total", "convergences", convergences_);
    for (const auto& [call, reads] : tally.by_call) print("read", call, reads.answered);
    for (const auto& [name, count] : injected_) print("fault", name, count);
    print("path", "watches reset", tally.watch_resets);
    for (const auto& [name, count] : fleet_.Totals()) print("path", name, count);
    for (const auto& [name, count] : TestPointsReached()) print("point", name, count);
  }

  Fleet& fleet_;
  const absl::Duration pace_;
  const internal::Deadline start_ = internal::Deadline::Now();
  std::vector<Fault> faults_;
  Dice dice_;
  std::deque<Active> active_;
  std::map<std::string, uint64_t> injected_;
  uint64_t total_ = 0;
  uint64_t pauses_ = 0;
  uint64_t convergences_ = 0;
  Workload workload_;
};

}  // namespace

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

}  // namespace qs::campaign
