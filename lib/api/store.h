// A root: it orders writes, and holds every value with its MVCC history.
#pragma once

#include <memory>

#include "lib/api/common_parts.h"
#include "lib/db/key_expirer.h"
#include "lib/db/root_writer.h"
#include "lib/rpc/client/parent_notifier.h"

namespace qs::internal {

struct StoreParts final : CommonParts {
  StoreParts(Core& core, const StoreOptions& options, std::unique_ptr<Component> archiver,
             std::unique_ptr<SharedLog> shared_log);
  static StoreParts& Of(const Store& store) {
    return static_cast<StoreParts&>(CommonParts::Of(store));
  }

  // The archiver stops after all that commit, so that it can publish the last entries. The shared
  // log stops before the writers, which ends their calls to etcd.
  std::vector<Component*> components() override {
    return {self_repair.get(), &filter_builder,       retention.get(),
            archiver.get(),    &root_writer,          &key_expirer,
            shared_log.get(),  parent_notifier.get(), &table_keeper};
  }
  RootWriter* writer() override { return &root_writer; }
  void OnServed(const std::string& address, const std::string& database,
                const Security& security) override;
  absl::Status Promote(uint64_t min_generation) override;

  const std::unique_ptr<Component> archiver;    // Null without an archive.
  const std::unique_ptr<SharedLog> shared_log;  // Null unless the root is on etcd.
  RootWriter root_writer;
  KeyExpirer key_expirer{core, root_writer};
  const std::unique_ptr<ParentNotifier> parent_notifier;  // Null if the root is on etcd.
};

}  // namespace qs::internal
