// Server reflection, by which tools such as grpcurl call qs without its .proto files.
//
// gRPC's own implementation takes a thread for each call and checks no credentials. Linking it also
// adds it to every other server of the host, and it describes all the host's messages.
#pragma once

#include "standard/qs_standard.pb.h"

namespace qs::internal {

standard::ReflectionResponse Reflect(const standard::ReflectionRequest& request);

}  // namespace qs::internal
