#include "bench/support/deployment.h"

#include <algorithm>
#include <fstream>
#include <random>
#include <utility>
#include <vector>

namespace qs::bench {
namespace {

template <typename RecordAt>
double WriteBatches(const std::function<void(const Batch&)>& write, size_t count,
                    const RecordAt& record_at) {
  constexpr size_t kBatchBytes = size_t{1} << 20;
  double seconds = 0;
  for (size_t next = 0; next < count;) {
    Batch batch;
    for (; next < count && batch.size_bytes() < kBatchBytes; ++next) {
      const Record& record = record_at(next);
      batch.Put(record.key, record.value);
    }
    const Stopwatch watch;
    write(batch);
    seconds += watch.seconds();
  }
  return seconds;
}

}  // namespace

double TimeBatches(const Synthetic& data, const std::function<void(const Batch&)>& write,
                   size_t count) {
  const std::vector<uint32_t> order = data.LoadOrder();
  return WriteBatches(write, std::min(count, order.size()),
                      [&](size_t i) { return data.At(order[i]); });
}

double Load(Writer& root, const Synthetic& data) {
  return TimeBatches(data, [&](const Batch& batch) { Must(root.Write(batch)); });
}

void Load(Writer& root, std::span<const Record> records) {
  WriteBatches([&](const Batch& batch) { Must(root.Write(batch)); }, records.size(),
               [&](size_t i) -> const Record& { return records[i]; });
}

void TimeReads(Node& node, std::span<const Probe> probes, Samples& samples) {
  for (const Probe& probe : probes) {
    bool found = false;
    samples.Time([&] { found = Must(node.Get(probe.key())).has_value(); });
    Require(found == probe.present, "a wrong answer");
  }
}

Security TokenIn(const std::filesystem::path& dir) {
  namespace fs = std::filesystem;
  const fs::path file = dir / "token";
  fs::create_directories(dir);
  if (!fs::exists(file)) {
    std::ofstream token(file);
    fs::permissions(file, fs::perms::owner_read | fs::perms::owner_write);
    std::random_device random;
    token << std::hex << random() << random() << random() << random() << " read,write\n";
  }
  return {.token_file = file};
}

std::unique_ptr<Node> OpenAlone(const std::filesystem::path& dir, Role role) {
  const std::string folder = dir / RoleName(role);
  if (role == Role::kProxy) return Must(Proxy::Open({.dir = folder}));
  if (role == Role::kReplica) return Must(Replica::Open({.dir = folder}));
  return Must(Store::Open({.dir = folder}));
}

void Fetch(Reader& reader, std::span<const std::string> keys) {
  constexpr size_t kBatchKeys = 256;
  for (size_t at = 0; at < keys.size(); at += kBatchKeys) {
    const auto part = keys.subspan(at, std::min(kBatchKeys, keys.size() - at));
    for (const auto& entry :
         Must(reader.MultiGet({part.begin(), part.end()}, {.timeout = absl::Minutes(1)})).entries) {
      Require(entry.has_value(), "a stored key read as absent");
    }
  }
}

Deployment::Deployment(std::filesystem::path dir, StoreOptions options)
    : dir_(std::move(dir)), security_(TokenIn(dir_)) {
  options.dir = dir_ / "root";
  root_ = Must(Store::Open(options));
  root_server_ = Serve(*root_);
}

std::unique_ptr<Replica> Deployment::OpenReplica(const std::string& folder,
                                                 ReplicaOptions options) {
  options.dir = dir_ / folder;
  options.upstreams = {root_address()};
  options.security = security_;
  auto replica = Must(Replica::Open(options));
  CatchUp(*replica);
  return replica;
}

Replica& Deployment::StartReplica(ReplicaOptions options) {
  replica_ = OpenReplica("replica", std::move(options));
  replica_server_ = Serve(*replica_);
  return *replica_;
}

std::unique_ptr<Proxy> Deployment::OpenProxy(const std::string& folder, ProxyOptions options) {
  options.dir = dir_ / folder;
  if (options.upstreams.empty()) options.upstreams = {replica_address()};
  options.security = security_;
  auto proxy = Must(Proxy::Open(options));
  CatchUp(*proxy);
  return proxy;
}

void Deployment::CatchUp(Node& node) const { Check(node.WaitFor(root_->index(), absl::Hours(1))); }

std::unique_ptr<Server> Deployment::Serve(Node& node) const {
  return Must(Server::Start({.listen = "127.0.0.1:0", .security = security_}, node));
}

}  // namespace qs::bench
