// The database that a command works on: a directory opened in this process, or a server.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "qs/batch.h"
#include "qs/client.h"
#include "qs/node.h"

namespace qs::program {

// The folder of a --dir that holds its named databases, and the one in it that holds `name`.
inline constexpr std::string_view kNamedFolder = "databases";
std::string FolderOf(std::string name);

// Where the database `name` lives under --dir. The default database is `dir` itself, so that the
// library opens the same path; named ones are in `dir`/databases. The default one joins those if
// they came first, or are created `with_others`.
absl::StatusOr<std::string> DatabaseDir(const std::string& dir, const std::string& name,
                                        bool with_others = false);

bool HasNamedDatabases(const std::string& dir);

// The names for which DatabaseDir finds something under `dir`, damaged or not, in order.
absl::StatusOr<std::vector<std::string>> DatabasesIn(const std::string& dir);

// The flags that lead DatabaseDir to `own_dir`, for advice in a message.
std::string FlagsForDatabase(const std::string& own_dir, const std::string& name);

// A command reads each value once, so it needs no hot table and little cache.
NodeOptions CommandNodeOptions();

// "a:1, b:1" as two addresses.
std::vector<std::string> SplitAddresses(const std::string& list);

struct Database;

// Exactly one of `dir` and `server` is set.
struct Target {
  std::string dir;
  std::string server;  // One address, or several with commas between.
  std::string db = std::string(kDefaultDatabase);
  bool db_given = false;  // By its flag or variable.
  Security security;
  absl::Duration timeout = absl::Seconds(30);
  DiscoveryOptions discovery;
  std::string message;  // For each write.

  // For a write to the open `database`; `expires` says that it sets a time to live. Empty for a
  // server, which takes the author from the credentials, and where the author alone would turn
  // existing data into a format that an older qs refuses.
  std::string Author(const Database& database, bool expires = false) const;
  // An empty batch with the author and the message.
  Batch NewBatch(const Database& database) const;

  ClientOptions client_options() const {
    return {.security = security,
            .database = db,
            .timeout = timeout,
            .discovery = discovery,
            .addresses = SplitAddresses(server)};
  }
  ReadOptions read_options() const { return {.timeout = timeout, .fill_cache = false}; }
};

struct Database {
  std::unique_ptr<Reader> reader;
  Writer* writer = nullptr;  // The same object. Null for a follower's directory.
  Node* node = nullptr;      // The same object, if it is in this process.
};

// The one that --db names, and otherwise those in the directory, or those on the server that the
// credential may read. Never none. Unimplemented for a server that is too old to list them.
absl::StatusOr<std::vector<std::string>> DatabasesOf(const Target& target);

// Opens a directory of any role, and changes none of its files. NotFound if it holds no database.
absl::StatusOr<Database> OpenToRead(const Target& target);

// As OpenToRead, but a root can be written. Nothing expires.
absl::StatusOr<Database> OpenExisting(const Target& target);

// NotFound for a directory that holds no database.
absl::Status CheckExists(const Target& target);

// Creates the database if its directory is missing or empty.
absl::StatusOr<Database> OpenToWrite(const Target& target);

}  // namespace qs::program
