// Where MultiGetInto keeps the buffer of an entry while that entry's key is absent.
#pragma once

#include <string>

namespace qs::internal {

// Each thread has its own spares, of a mebibyte at most.
void KeepSpareBuffer(std::string&& buffer);
// An empty string if there is none.
std::string TakeSpareBuffer();

}  // namespace qs::internal
