// What the node answers to an attached reader's requests.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "lib/rpc/attach/attached_database.h"

namespace qs::internal::attach {

using AttachedDatabases = std::map<std::string, std::unique_ptr<AttachedDatabase>, std::less<>>;

struct Answer {
  std::string bytes;
  // If it is open, it is sent with the first byte, and so is the database's file of read samples.
  Descriptor tables_file = Descriptor();
};

// Whether the rest of a request that starts so is worth reading.
bool IsPlausible(const Request& request);

// A greeting sets `database`, which the connection keeps. A read may block on the disk or a fetch,
// and ends within a second once it is no longer `wanted`. None means that the connection should be
// closed, after which the reader tries again.
std::optional<Answer> AnswerRequest(const AttachedDatabases& databases,
                                    const AttachedDatabase*& database, const Request& request,
                                    std::string_view payload, absl::FunctionRef<bool()> wanted);

}  // namespace qs::internal::attach
