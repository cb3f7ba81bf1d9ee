// The features that need libcurl: Consul, etcd and archives. The target qs::qs has them and
// qs::core does not, so the rest of the library reaches lib/ext only through this interface.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "lib/util/status.h"
#include "qs/store.h"

namespace qs::internal {

class CancellationToken;
class Component;
class Link;
class SharedLog;

// How to read an archive.
struct ArchiveSourceOptions {
  std::string url = {};
  std::string database = {};
  std::vector<std::string> caches = {};
  Security security = {};  // Towards the caches.
  Logger log = {};
};

class Extensions {
 public:
  // A part is made in two steps, so that its options are checked before the node's directory is
  // touched. The second step can be taken once.
  template <typename Part>
  using Factory = std::function<std::unique_ptr<Part>(Core&)>;
  using LookUp = std::function<absl::StatusOr<std::vector<Endpoint>>(const CancellationToken&)>;

  virtual ~Extensions() = default;

  virtual absl::StatusOr<LookUp> ConsulLookUp(const std::string& service,
                                              const DiscoveryOptions& options) const = 0;
  virtual absl::StatusOr<Factory<SharedLog>> PrepareEtcdRoot(const StoreOptions& options) const = 0;
  virtual absl::StatusOr<Factory<Component>> PrepareArchiver(const ArchiveOptions& options,
                                                             const std::string& database) const = 0;
  virtual absl::StatusOr<std::unique_ptr<Link>> DialArchive(ArchiveSourceOptions options) const = 0;
};

// Defined in lib/ext, which qs::qs has the linker include. Without that, its address is null.
extern "C" [[gnu::weak]] const Extensions* QsLinkedExtensions();

// `feature` names, for the error, what needs them.
inline absl::StatusOr<const Extensions*> RequireExtensions(std::string_view feature) {
  if (QsLinkedExtensions != nullptr) return QsLinkedExtensions();
  return absl::FailedPreconditionError(fmt::format(
      "{} needs the CMake target qs::qs, but this program links only qs::core", feature));
}

}  // namespace qs::internal
