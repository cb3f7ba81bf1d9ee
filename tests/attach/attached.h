// A node that readers attach to, and ways to ask them.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "absl/time/clock.h"
#include "qs/attached_reader.h"
#include "qs/qs.h"
#include "tests/support/data.h"
#include "tests/support/deployment.h"

namespace qs::test {

using std::chrono::milliseconds;
using Tried = AttachedReader::Tried;

// An attachable root with its AttachServer. Both keep their place across restarts.
class AttachedRoot {
 public:
  explicit AttachedRoot(NodeOptions node = {})
      : options{.dir = dir / "root", .node = std::move(node)} {
    options.node.attachable = true;
    Start();
  }

  void Start() {
    store = Must(Store::Open(options));
    server = Must(AttachServer::Start({.listen = address}, *store));
  }
  void Stop() {
    server.reset();
    store.reset();
  }

  TempDir dir;
  const std::string address = "unix:" + dir / "attach";
  StoreOptions options;
  std::unique_ptr<Store> store;
  std::unique_ptr<AttachServer> server;
};

inline AttachedReader Attach(const std::string& address) {
  AttachedReader reader(address);
  reader.SetTimeout(absl::ToChronoMilliseconds(kPatience));
  return reader;
}

// The code of the error that `read` throws, or QS_OK.
inline int CodeOf(const std::function<void()>& read) {
  try {
    read();
  } catch (const AttachError& error) {
    return error.code();
  }
  return QS_OK;
}

inline Tried Try(const AttachedReader& reader, std::string_view key) {
  std::string value;
  return reader.TryGetInto(key, value);
}

}  // namespace qs::test
