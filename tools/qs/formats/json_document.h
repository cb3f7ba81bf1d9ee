// Reading a file that is one JSON value: settings, records, or what Consul or etcd exported.
#pragma once

#include "absl/status/status.h"
#include "formats/format.h"
#include "formats/record.h"
#include "util/io.h"

namespace qs::program {

// For the formats kJson, kConsul and kEtcd. Plain JSON is an object, whose nested names are joined
// by slashes, or an array of records as in JSON Lines.
absl::Status ReadJsonDocument(Input& input, const ChosenFormat& chosen, const Columns& columns,
                              const RecordVisitor& visit, const NoteVisitor& note);

}  // namespace qs::program
