// GET on /v1/scan, which lists a range in pages that are all read at one index.
#pragma once

#include "absl/status/statusor.h"
#include "http/message.h"
#include "qs/node.h"
#include "serve/held_snapshots.h"

namespace qs::program {

// May wait for the disk or a fetch. If another page follows, its snapshot is left in `held`.
absl::StatusOr<HttpResponse> ReadScanPage(Node& node, HeldSnapshots& held,
                                          const HttpRequest& request, const ReadOptions& options);

}  // namespace qs::program
