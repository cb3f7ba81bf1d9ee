// Between Protobuf messages and the bytes that gRPC carries, for code that chooses on which thread
// that work is done.
#pragma once

#include <google/protobuf/message_lite.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/proto_buffer_reader.h>
#include <grpcpp/support/slice.h>

#include <cstddef>
#include <cstdint>

namespace qs::internal {

// `bytes` must be what the message's ByteSizeLong has just returned.
inline grpc::ByteBuffer Encode(const google::protobuf::MessageLite& message, size_t bytes) {
  const grpc::Slice slice(bytes);
  static_cast<void>(message.SerializeWithCachedSizesToArray(const_cast<uint8_t*>(slice.begin())));
  return {&slice, 1};
}
inline grpc::ByteBuffer Encode(const google::protobuf::MessageLite& message) {
  return Encode(message, message.ByteSizeLong());
}

// Frees `bytes`. False if they are no such message.
inline bool Parse(grpc::ByteBuffer& bytes, google::protobuf::MessageLite& message) {
  grpc::ByteBuffer taken;
  taken.Swap(&bytes);
  grpc::ProtoBufferReader reader(&taken);
  return reader.status().ok() && message.ParseFromZeroCopyStream(&reader);
}

}  // namespace qs::internal
