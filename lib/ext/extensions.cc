#include "lib/db/extensions.h"

#include <utility>

#include "lib/ext/archive/archive_link.h"
#include "lib/ext/archive/archiver.h"
#include "lib/ext/consul/consul.h"
#include "lib/ext/etcd/etcd_root.h"
#include "lib/rpc/client/connection.h"
#include "lib/util/address.h"

namespace qs::internal {
namespace {

class AllExtensions final : public Extensions {
 public:
  absl::StatusOr<LookUp> ConsulLookUp(const std::string& service,
                                      const DiscoveryOptions& options) const override {
    QS_ASSIGN_OR_RETURN(const std::shared_ptr<Consul> consul, Consul::Open(options.consul));
    return [consul, service, sites = options.max_sites](const CancellationToken& cancellation) {
      return consul->LookUp(service, sites, cancellation);
    };
  }

  absl::StatusOr<Factory<SharedLog>> PrepareEtcdRoot(const StoreOptions& options) const override {
    const EtcdOptions& etcd = options.etcd;
    if (!etcd.advertise.empty()) {
      QS_RETURN_IF_ERROR(Annotate(Address::Parse(etcd.advertise).status(), "etcd.advertise"));
    }
    QS_RETURN_IF_ERROR(
        Require({{!etcd.prefix.empty() && etcd.prefix.size() <= 1024 &&
                      etcd.prefix.find(':') == std::string::npos,
                  "etcd.prefix must have 1 to 1024 bytes, and no colon"},
                 {etcd.timeout > absl::ZeroDuration(), "etcd.timeout must be positive"},
                 {etcd.max_log_bytes > 0, "etcd.max_log_bytes must be positive"}}));
    QS_RETURN_IF_ERROR(StartGrpc());
    const auto log = std::make_shared<std::unique_ptr<EtcdLog>>();  // A Factory must be copyable.
    QS_ASSIGN_OR_RETURN(*log, EtcdLog::Open(etcd));
    return
        [log, etcd](Core& core) { return std::make_unique<EtcdRoot>(core, std::move(*log), etcd); };
  }

  absl::StatusOr<Factory<Component>> PrepareArchiver(const ArchiveOptions& archive,
                                                     const std::string& database) const override {
    QS_RETURN_IF_ERROR(
        Require({{archive.interval > absl::ZeroDuration(), "archive.interval must be positive"},
                 {archive.retention >= absl::Seconds(1), "archive.retention must be at least 1s"},
                 {archive.close_timeout >= absl::ZeroDuration(),
                  "archive.close_timeout must not be negative"}}));
    QS_ASSIGN_OR_RETURN(const std::shared_ptr<Bucket> bucket, Bucket::Open(archive.url, database));
    return [bucket, archive](Core& core) { return NewArchiver(core, bucket, archive); };
  }

  absl::StatusOr<std::unique_ptr<Link>> DialArchive(ArchiveSourceOptions options) const override {
    return internal::DialArchive(options);
  }
};

}  // namespace

const Extensions* QsLinkedExtensions() {
  static const auto* const extensions = new AllExtensions;
  return extensions;
}

}  // namespace qs::internal
