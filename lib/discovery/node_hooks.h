// Ties an address book to the node that uses it.
#pragma once

#include "lib/discovery/address_book.h"

namespace qs::internal {

class Core;

// Keeps the last good lists in the node's directory, and logs failed look-ups. The book must be
// stopped by one of the node's components, since the directory is released after them.
AddressBook::Hooks HooksOf(const Core& core);

}  // namespace qs::internal
