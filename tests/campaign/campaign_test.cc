// The campaigns, and the program that runs them. docs/testing.md describes them.
#include "tests/campaign/campaign.h"

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "lib/util/status.h"
#include "tests/campaign/etcd_fleet.h"
#include "tests/campaign/process_host.h"
#include "tests/campaign/scenario_fleet.h"
#include "tests/support/status.h"

ABSL_FLAG(uint64_t, faults, 60,
          "The faults to inject in Campaigns.InProcess; fewer with many keys");
ABSL_FLAG(uint64_t, etcd_faults, 29, "The faults to inject in OnEtcd.Campaign");
ABSL_FLAG(uint64_t, kills, 8, "The SIGKILLs to send in Campaigns.RealProcesses");

namespace qs::campaign {
namespace {

TEST(Campaigns, InProcess) {
  const uint64_t seed = AnnounceSeed();
  const Scenario scenario = Scenario::Draw(seed);
  fmt::print(stderr, "{}", scenario.Describe());
  const KeyCount keys(scenario.keys);
  History history(seed, scenario.writes);
  ScenarioFleet fleet(history, scenario);
  // Each resync copies all the data, so a fault costs more where there is more of it.
  const uint64_t divisor = scenario.keys > 50'000 ? 8 : HasManyKeys() ? 3 : 1;
  RunCampaign(fleet, absl::Milliseconds(30), "", absl::GetFlag(FLAGS_faults) / divisor);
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
