// What all the connections of the Redis listener share.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "qs/security.h"
#include "resp/scan_cursors.h"
#include "serve/databases.h"
#include "serve/read_pool.h"

namespace qs::program {

struct RespService {
  // The nodes must outlive this.
  RespService(Nodes nodes, std::vector<std::string> numbered, std::unique_ptr<AccessPolicy> access,
              absl::Duration read_timeout)
      : nodes(std::move(nodes)),
        numbered(std::move(numbered)),
        access(std::move(access)),
        reads(read_timeout) {}

  const Nodes nodes;
  const std::vector<std::string> numbered;  // The setting resp-db.
  const std::unique_ptr<AccessPolicy> access;
  ScanCursors cursors;
  ReadPool reads;
};

}  // namespace qs::program
