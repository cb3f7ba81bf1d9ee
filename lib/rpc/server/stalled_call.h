// What client and server agree on about a call that is ended because its caller stalled.
#pragma once

namespace qs::internal {

// The message of the call's Unavailable.
inline constexpr const char* kStalledCall =
    "the server ended the call: the caller was not taking a large reply while other reads waited "
    "for the memory";

// Metadata of a scan, with a random number. If the scan stalls, the server keeps its data as the
// snapshot of that number, from which the client can go on.
inline constexpr const char* kScanIdKey = "qs-scan-id";

}  // namespace qs::internal
