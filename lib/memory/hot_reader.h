// Lookups in the hot table by the node's own threads, into strings.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "lib/memory/hot_lookup.h"
#include "lib/storage/record.h"

namespace qs::internal {

class HotReader : public hot::Lookup<Bounds::kTrusted> {
 public:
  using Held = hot::Held;
  using Lookup::Lookup;

  // Unless the result is kYes, `bytes` and `id` may have been overwritten with anything.
  Held Find(std::string_view key, uint64_t hash, Form form, std::string& bytes, ValueId& id) const {
    const auto copy = [&](const hot::ItemHeader& header, const char* from, size_t size) {
      // A buffer of the right size is common, and assigning costs more than the copy.
      if (bytes.size() == size) {
        CopyRacily(bytes.data(), from, size);
      } else {
        bytes.clear();
        bytes.append(ViewRacily(from, size));
      }
      id.index = header.index;
      id.length = static_cast<uint32_t>(header.length);
      id.checksum = header.checksum;
      id.encoding = header.compressed != 0 ? Encoding::kZstd : Encoding::kRaw;
    };
    const Held held = Lookup::Find(key, hash, form, copy);
    return held == Held::kUnsure ? Held::kNo : held;
  }
};

}  // namespace qs::internal
