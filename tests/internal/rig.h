// Real nodes in one process, with a hook wherever they touch the disk, the network or their host.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "lib/api/open.h"
#include "lib/db/core.h"
#include "lib/testing/fake_clock.h"
#include "lib/testing/network.h"
#include "tests/internal/disk.h"
#include "tests/support/data.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace qs::test {

inline constexpr ReadOptions kPatient{.timeout = kPatience};

// One machine. Thread-safe.
class Host {
 public:
  // May change a frame on its way here, or end the stream with an error.
  using FrameEditor = std::function<absl::Status(const v1::FollowRequest&, v1::Frame&)>;
  using ReplyEditor = std::function<void(const std::string& replica, v1::FetchReply&)>;

  Disk disk;
  // After a read has found its record, and before it fetches or fills a cache.
  Hook access;
  // After a replica has answered a fetch, and before the answer arrives here.
  Hook reply;

  // Null ends the editing.
  void EditFrames(FrameEditor editor);
  void EditReplies(ReplyEditor editor);
  // Waits for the node to log a line that contains `text`.
  ::testing::AssertionResult Logs(std::string_view text);

 private:
  friend class Rig;
  class EditedLink;
  class EditedStream;

  std::mutex mu_;
  FrameEditor edit_frame_;
  ReplyEditor edit_reply_;
  std::string log_;
  std::unique_ptr<Node> node_;
};

// A host's name is also its address and directory. Opening a name again restarts that host.
class Rig : public ::testing::Test {
 protected:
  using Names = std::vector<std::string>;

  ~Rig() override;

  Store& OpenRoot(const std::string& name = "root");
  // These two wait until the node is ready.
  Replica& OpenReplica(const std::string& name = "replica", Names upstreams = {"root"});
  Proxy& OpenProxy(ProxyOptions options = {.upstreams = {"root"}});
  void Close(const std::string& name) { host(name).node_.reset(); }

  Host& host(const std::string& name);
  std::string dir(const std::string& name) const { return dir_ / name; }

  // Lets the node's log and history expire, and compacts them away.
  void Expire(Node& node);
  // Stops the root, and restarts the replica `name` as its successor, at its address too.
  Store& Promote(const std::string& name);

  internal::FakeClock clock_;
  internal::Network network_;

 private:
  template <typename T, typename Options>
  T& Open(const std::string& name, Options options,
          absl::StatusOr<std::unique_ptr<T>> (*open)(const Options&,
                                                     const internal::NodeEnvironment&));

  TempDir dir_;
  std::mutex mu_;
  std::map<std::string, Host> hosts_;
};

internal::Core& CoreOf(const Node& node);
std::shared_ptr<internal::Database> DatabaseOf(const Node& node);

// Waits until the node has `index`. Throws as Must does, as do the next three.
void Reach(Node& node, Index index);
void RebuildFilter(Node& node);
// Finishes storing the values that the proxy has fetched.
void StoreFetched(Proxy& proxy);
// Drops every value from the proxy's disk and memory.
void EvictAll(Proxy& proxy);

// Whether `key` is answered from the hot table.
bool IsHot(Node& node, std::string_view key);
// Waits until the node has loaded its hot table.
void AwaitLoaded(Node& node);
// Does that, and then empties the table, so that the next reads go to disk.
void Chill(Node& node);

}  // namespace qs::test
