#include "bench/deployment.h"

#include <algorithm>
#include <fstream>
#include <random>
#include <utility>
#include <vector>

#include "bench/measure.h"

namespace qs::bench {
namespace {

template <typename RecordAt>
void WriteBatches(Store& store, size_t count, const RecordAt& record_at) {
  constexpr size_t kBatchBytes = size_t{1} << 20;
  for (size_t next = 0; next < count;) {
    Batch batch;
    for (; next < count && batch.size_bytes() < kBatchBytes; ++next) {
      const Record& record = record_at(next);
      batch.Put(record.key, record.value);
    }
    Must(store.Write(batch));
  }
}

}  // namespace

void Load(Store& store, std::span<const Record> records) {
  WriteBatches(store, records.size(), [&](size_t i) -> const Record& { return records[i]; });
}

void Load(Store& store, const Synthetic& data) {
  const std::vector<uint32_t> order = data.LoadOrder();
  WriteBatches(store, order.size(), [&](size_t i) { return data.At(order[i]); });
}

void Fetch(Reader& reader, std::span<const std::string> keys) {
  constexpr size_t kBatchKeys = 256;
  for (size_t at = 0; at < keys.size(); at += kBatchKeys) {
    const auto part = keys.subspan(at, std::min(kBatchKeys, keys.size() - at));
    for (const auto& entry : Must(reader.MultiGet({part.begin(), part.end()})).entries) {
      Require(entry.has_value(), "a stored key read as absent");
    }
  }
}

Deployment::Deployment(std::filesystem::path dir, StoreOptions options)
    : dir_(std::move(dir)), security_{.token_file = dir_ / "token"} {
  std::filesystem::create_directories(dir_);
  std::ofstream token(security_.token_file);
  std::filesystem::permissions(security_.token_file, std::filesystem::perms::owner_read |
                                                         std::filesystem::perms::owner_write);
  std::random_device random;
  token << std::hex << random() << random() << random() << random() << std::endl;

  options.dir = dir_ / "root";
  root_ = Must(Store::Open(options));
  root_server_ = Serve(*root_);
}

Replica& Deployment::StartReplica(ReplicaOptions options) {
  options.dir = dir_ / "replica";
  options.upstreams = {root_address()};
  options.security = security_;
  replica_ = Must(Replica::Open(options));
  CatchUp(*replica_);
  replica_server_ = Serve(*replica_);
  return *replica_;
}

std::unique_ptr<Proxy> Deployment::OpenProxy(const std::string& folder, ProxyOptions options) {
  options.dir = dir_ / folder;
  options.upstreams = {replica_address()};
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
