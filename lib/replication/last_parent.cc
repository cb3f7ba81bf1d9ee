#include "lib/replication/last_parent.h"

#include <string>

#include "lib/util/coding.h"

namespace qs::internal {
namespace {

// Outside the data directory, so that no backup takes it along.
std::string HintPath(const Directory& directory) { return directory.path() + "/parent.hint"; }

}  // namespace

void RememberParent(const Core& core, const Endpoint& parent) {
  const auto database = core.db().Current();
  if (!database.ok()) return;
  const Directory& directory = (*database)->directory();
  std::string contents;
  PutBytes(contents, parent.address);
  PutBytes(contents, parent.tls_name);
  if (directory.LoadHint(HintPath(directory)) == contents) return;
  directory.SaveHint(HintPath(directory), contents).IgnoreError();
}

std::optional<Endpoint> RecallParent(const Directory& directory) {
  const std::optional<std::string> contents = directory.LoadHint(HintPath(directory));
  if (!contents) return std::nullopt;
  ByteReader reader(*contents);
  Endpoint parent;
  parent.address = reader.Bytes();
  parent.tls_name = reader.Bytes();
  return reader.ok() ? std::optional(parent) : std::nullopt;
}

void ForgetParent(const Directory& directory) { directory.RemoveHint(HintPath(directory)); }

}  // namespace qs::internal
