// A host that links qs::core and qs::testing, but not qs::qs. scripts/check-package.sh also builds
// it against the installed package, so it uses nothing from tests/support.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <link.h>

#include <cstdlib>
#include <filesystem>
#include <string>

#include "qs/qs.h"
#include "qs/testing.h"

namespace qs {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

std::string LoadedLibraries() {
  std::string names;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t /*size*/, void* all) {
        static_cast<std::string*>(all)->append(library->dlpi_name).push_back('\n');
        return 0;
      },
      &names);
  return names;
}

class CoreOnly : public ::testing::Test {
 protected:
  void SetUp() override { ASSERT_NE(mkdtemp(dir_.data()), nullptr); }
  void TearDown() override { std::filesystem::remove_all(dir_); }

  std::string dir_ = ::testing::TempDir() + "qs-core-XXXXXX";
};

TEST_F(CoreOnly, ReplicatesWithoutLoadingLibcurl) {
  const auto root = Store::Open({.dir = dir_ + "/root"}).value();
  const auto server = Server::Start({.listen = "unix:" + dir_ + "/socket"}, *root).value();
  const auto replica =
      Replica::Open({.dir = dir_ + "/replica", .upstreams = {server->address()}}).value();
  const auto client = Client::Connect({.address = server->address()}).value();
  const Index index = client->Write(Batch().Put("key", "value")).value();
  ASSERT_EQ(replica->WaitFor(index, absl::Minutes(1)), absl::OkStatus());
  EXPECT_EQ(replica->Get("key").value().value().value, "value");
  EXPECT_EQ(testing::Cluster::Create().status(), absl::OkStatus());

  EXPECT_THAT(LoadedLibraries(), HasSubstr("libgrpc"));
  EXPECT_THAT(LoadedLibraries(), Not(HasSubstr("libcurl")));
  EXPECT_THAT(LoadedLibraries(), Not(HasSubstr("libpugixml")));
}

TEST_F(CoreOnly, OptionsThatNeedMoreNameTheTargetToLink) {
  const std::string dir = dir_ + "/node";
  const std::string url = "file://" + dir_ + "/bucket";
  const std::string socket = "unix:" + dir_ + "/socket";
  const std::string consul = "consul://qs";
  // Not a usable URL, so that no agent is asked even if this program were given the extensions.
  const DiscoveryOptions discovery{.consul = {.url = "none"}};
  const struct {
    const char* name;
    absl::Status status;
  } cases[] = {
      {"etcd", Store::Open({.dir = dir, .etcd = {.endpoints = {socket}}}).status()},
      {"a root's archive", Store::Open({.dir = dir, .archive = {.url = url}}).status()},
      {"a replica's archive",
       Replica::Open({.dir = dir, .upstreams = {socket}, .archive = {.url = url}}).status()},
      {"a replica of an archive", Replica::Open({.dir = dir, .upstreams = {url}}).status()},
      {"a proxy of an archive",
       Proxy::Open({.dir = dir, .upstreams = {url}, .replicas = {socket}}).status()},
      {"a replica's Consul",
       Replica::Open({.dir = dir, .upstreams = {consul}, .discovery = discovery}).status()},
      {"a proxy's Consul",
       Proxy::Open(
           {.dir = dir, .upstreams = {socket}, .replicas = {consul}, .discovery = discovery})
           .status()},
      {"a client's Consul", Client::Connect({.address = consul, .discovery = discovery}).status()},
  };
  for (const auto& c : cases) {
    SCOPED_TRACE(c.name);
    EXPECT_EQ(c.status.code(), absl::StatusCode::kFailedPrecondition);
    EXPECT_THAT(c.status.ToString(), HasSubstr("qs::qs"));
  }
  EXPECT_FALSE(std::filesystem::exists(dir));
}

}  // namespace
}  // namespace qs
