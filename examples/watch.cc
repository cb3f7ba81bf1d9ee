// Keeps a map equal to the keys under a prefix, and prints its size after every change. It watches
// a remote node; a Store, Replica or Proxy in this process works the same way.
#include "qs/watch.h"

#include <iostream>
#include <map>
#include <string>
#include <utility>

#include "or_exit.h"
#include "qs/client.h"

namespace {

// Always what the root held at one index: new contents replace the old only once they are whole.
class Mirror {
 public:
  using Map = std::map<std::string, std::string>;

  // Returns whether map() moved to the event's cursor.
  bool Apply(qs::WatchEvent event) {
    using enum qs::WatchEvent::Kind;
    if (event.kind == kReset) incoming_.clear();
    Map& target = event.kind == kContents ? incoming_ : map_;
    for (qs::Change& change : event.changes) {
      if (change.entry) {
        target[change.key] = std::move(change.entry->value);
      } else {
        target.erase(change.key);
      }
    }
    if (event.kind == kSynced) map_ = std::exchange(incoming_, {});
    return event.kind == kSynced || event.kind == kBatch;
  }

  const Map& map() const { return map_; }

 private:
  Map map_;
  Map incoming_;
};

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) {
    std::cerr << "usage: example_watch ADDRESS TOKEN_FILE PREFIX\n";
    return 2;
  }
  const auto client =
      OrExit(qs::Client::Connect({.address = argv[1], .security = {.token_file = argv[2]}}));
  OrExit(client->WaitUntilReady(absl::Seconds(30)));
  const auto watcher = OrExit(client->Watch({.prefix = argv[3]}));

  for (Mirror mirror;;) {
    absl::StatusOr<qs::WatchEvent> next = watcher->Next(absl::Seconds(30));
    if (absl::IsDeadlineExceeded(next.status())) continue;  // Nothing changed, or no connection.
    qs::WatchEvent event = OrExit(std::move(next));
    const qs::Index index = event.cursor.index;
    if (mirror.Apply(std::move(event))) {
      std::cout << mirror.map().size() << " keys at index " << index << std::endl;
    }
  }
}
