#include "bench/peers/etcd.h"

#include <memory>

#include "bench/peers/channel.h"
#include "bench/support/measure.h"
#include "etcd.grpc.pb.h"
#include "fmt/core.h"

namespace qs::bench {
namespace {

namespace pb = etcdserverpb;

grpc::Status Commit(pb::KV::Stub& stub, const Batch& batch) {
  pb::Puts puts;
  for (const auto& [key, value] : batch.operations()) {
    pb::Pair& pair = *puts.add_operations()->mutable_put();
    pair.set_key(key);
    pair.set_value(*value);
  }
  grpc::ClientContext context;
  pb::Unread reply;
  return puts.operations_size() == 1 ? stub.Put(&context, puts.operations(0).put(), &reply)
                                     : stub.Txn(&context, puts, &reply);
}

class Watcher {
 public:
  Watcher(const std::string& address, std::string prefix)
      : stub_(NewChannel(address)), stream_(stub_.Watch(&context_)) {
    pb::Subscription subscription;
    subscription.mutable_create()->set_key(prefix);
    ++prefix.back();
    subscription.mutable_create()->set_end(prefix);
    pb::Notice notice;
    Require(stream_->Write(subscription) && stream_->Read(&notice) && notice.created(),
            "etcd refused a watch");
  }
  ~Watcher() { context_.TryCancel(); }

  std::string NextKey() {
    pb::Notice notice;
    Require(stream_->Read(&notice) && notice.events_size() == 1, "etcd's watch missed a write");
    return notice.events(0).pair().key();
  }

 private:
  pb::Watch::Stub stub_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<pb::Subscription, pb::Notice>> stream_;
};

}  // namespace

Etcd::Etcd(const std::filesystem::path& dir) : address_(fmt::format("127.0.0.1:{}", FreePort())) {
  std::filesystem::create_directories(dir);
  const std::string peer_url = fmt::format("http://127.0.0.1:{}", FreePort());
  process_.emplace(
      std::vector<std::string>{
          "etcd", "--name=alone", "--data-dir=" + (dir / "data").string(),
          "--listen-client-urls=http://" + address_, "--advertise-client-urls=http://" + address_,
          "--listen-peer-urls=" + peer_url, "--initial-advertise-peer-urls=" + peer_url,
          "--initial-cluster=alone=" + peer_url, "--max-txn-ops=100000", "--logger=zap",
          "--log-level=error"},
      dir / "log");
  const auto writable = [&] {
    process_->RequireRunning();
    pb::KV::Stub stub(NewChannel(address_));
    return Commit(stub, Batch().Put("started", "")).ok();
  };
  Require(Eventually(60, writable), "etcd did not start");
}

std::function<void(const Batch&)> Etcd::Connect() const {
  return [stub = std::make_shared<pb::KV::Stub>(NewChannel(address_))](const Batch& batch) {
    const grpc::Status status = Commit(*stub, batch);
    if (!status.ok()) Require(false, "etcd: " + status.error_message());
  };
}

std::function<std::string(const std::string&)> Etcd::ConnectReader() const {
  return [stub = std::make_shared<pb::KV::Stub>(NewChannel(address_))](const std::string& key) {
    pb::Query query;
    query.set_key(key);
    query.set_serializable(true);
    grpc::ClientContext context;
    pb::Found found;
    Require(stub->Range(&context, query, &found).ok() && found.entries_size() == 1,
            "etcd did not find a key");
    return found.entries(0).value();
  };
}

std::function<std::string()> Etcd::Watch(const std::string& prefix) const {
  return [watcher = std::make_shared<Watcher>(address_, prefix)] { return watcher->NextKey(); };
}

}  // namespace qs::bench
