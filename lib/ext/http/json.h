// Reading other services' JSON with Protobuf's parser, which the library links anyway.
#pragma once

#include <google/protobuf/struct.pb.h>
#include <google/protobuf/util/json_util.h>

#include <string>

namespace qs::internal {

using Json = google::protobuf::Value;

// Of no kind if `text` is not JSON.
inline Json ParseJson(const std::string& text) {
  Json json;
  return google::protobuf::util::JsonStringToMessage(text, &json).ok() ? json : Json();
}

// Of no kind if there is no such member.
inline const Json& Member(const Json& object, const char* name) {
  const auto found = object.struct_value().fields().find(name);
  return found == object.struct_value().fields().end() ? Json::default_instance() : found->second;
}

}  // namespace qs::internal
