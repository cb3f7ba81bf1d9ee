#include "lib/ext/http/xml.h"

#include <pugixml.hpp>

namespace qs::internal {

std::string XmlElement(std::string_view xml, std::string_view tag) {
  pugi::xml_document document;
  document.load_buffer(xml.data(), xml.size(), pugi::parse_default | pugi::parse_trim_pcdata);
  return document.find_node([tag](pugi::xml_node node) { return node.name() == tag; }).text().get();
}

}  // namespace qs::internal
