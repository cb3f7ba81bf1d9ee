#include "lib/storage/marker.h"

#include <sstream>

#include "lib/util/hash.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

std::string Fields(const Marker& marker) {
  // A reader of format 1 would ignore `deposed` and let the root write, so it must refuse the file.
  // The data's own format then moves to another line, since it applies again after a promote.
  const uint32_t format = marker.deposed_by != 0 ? kNewestFormat : marker.format;
  std::string text =
      fmt::format("format {}\nrole {}\ndata {}\n", format, RoleName(marker.role), marker.data);
  if (marker.etcd != 0) text += fmt::format("etcd {}\n", marker.etcd);
  if (marker.deposed_by != 0) text += fmt::format("deposed {}\n", marker.deposed_by);
  if (marker.deposed_by != 0 && marker.format != kFirstFormat) {
    text += fmt::format("data-format {}\n", marker.format);
  }
  return text;
}

std::string CheckLine(std::string_view fields) {
  return fmt::format("check {:016x}\n", Hash(fields));
}

}  // namespace

absl::StatusOr<Marker> Marker::Decode(std::string_view text) {
  absl::Status damaged = absl::DataLossError(fmt::format("its file {} is damaged", kFileName));
  // The line is optional. Without it, a changed digit goes unnoticed here.
  if (const size_t at = text.rfind("check "); at != std::string_view::npos) {
    if (text.substr(at) != CheckLine(text.substr(0, at))) return damaged;
    text = text.substr(0, at);
  }
  std::istringstream lines{std::string(text)};
  std::string label, role;
  uint64_t format = 0;
  Marker marker;
  lines >> label >> format;
  if (label == "format" && format > kNewestFormat) {
    return absl::FailedPreconditionError(
        fmt::format("it has format version {}, newer than the {} that this qs reads; upgrade qs",
                    format, kNewestFormat));
  }
  lines >> label >> role >> label >> marker.data;
  uint64_t data_format = kFirstFormat;
  while (lines >> label) {
    lines >> (label == "etcd" ? marker.etcd : label == "deposed" ? marker.deposed_by : data_format);
  }
  if ((marker.deposed_by != 0 ? data_format : format) == kNewestFormat)
    marker.format = kNewestFormat;
  for (const Role known : {Role::kRoot, Role::kReplica, Role::kProxy}) {
    marker.role = known;
    if (text == Fields(marker)) return marker;
  }
  return damaged;
}

std::string Marker::Encode() const {
  const std::string fields = Fields(*this);
  return fields + CheckLine(fields);
}

}  // namespace qs::internal
