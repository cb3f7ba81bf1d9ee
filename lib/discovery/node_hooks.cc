#include "lib/discovery/node_hooks.h"

#include "lib/db/core.h"
#include "lib/util/hash.h"
#include "lib/util/status.h"

namespace qs::internal {

AddressBook::Hooks HooksOf(const Core& core) {
  const absl::StatusOr<std::shared_ptr<Database>> database = core.db().Current();
  if (!database.ok()) return {};
  const Directory& directory = (*database)->directory();
  const auto file = [&directory](const std::string& name) {
    return fmt::format("{}/peers-{:016x}.hint", directory.path(), Hash(name));
  };
  return {
      .load = [&directory,
               file](const std::string& name) { return directory.LoadHint(file(name)); },
      .save =
          [&directory, file](const std::string& name, const std::string& saved) {
            static Mutex one_writer;  // Two lists of one node may hold the same name.
            MutexLock lock(one_writer);
            directory.SaveHint(file(name), saved).IgnoreError();
          },
      .failed = [&core](const absl::Status& why) { core.Log(LogLevel::kWarning, Message(why)); },
  };
}

}  // namespace qs::internal
