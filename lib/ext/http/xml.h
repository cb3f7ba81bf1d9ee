// Reading other services' XML.
#pragma once

#include <string>
#include <string_view>

namespace qs::internal {

// The text of the first element named `tag`, at any depth. Empty if there is none.
std::string XmlElement(std::string_view xml, std::string_view tag);

}  // namespace qs::internal
