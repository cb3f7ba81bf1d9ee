// The formats with one entry a line and comments: lists, hosts files and .env files.
#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "formats/record.h"
#include "util/io.h"

namespace qs::program {

// Each line is a key, whose value is empty.
absl::Status ReadList(Input& input, const RecordVisitor& visit);

// Each line is an IP address and names. A name is a key, and the address its value.
absl::Status ReadHosts(Input& input, const RecordVisitor& visit);
bool IsHostsLine(std::string_view line);

// NAME=VALUE, with quotes as in a shell. Nothing is expanded.
absl::Status ReadEnv(Input& input, const RecordVisitor& visit);
bool IsEnvLine(std::string_view line);

}  // namespace qs::program
