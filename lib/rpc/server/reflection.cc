#include "lib/rpc/server/reflection.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/descriptor.pb.h>

#include <algorithm>
#include <array>
#include <string>

#include "absl/status/status.h"
#include "qs/v1/data.pb.h"
#include "qs/v1/replication.pb.h"

namespace qs::internal {
namespace {

using ProtoFile = google::protobuf::FileDescriptor;

std::array<const ProtoFile*, 3> OwnFiles() {
  return {v1::GetRequest::descriptor()->file(), v1::FetchRequest::descriptor()->file(),
          v1::TreeNode::descriptor()->file()};
}

// Null unless the request names one of qs's files, or something in one.
const ProtoFile* FileFor(const standard::ReflectionRequest& request) {
  const auto files = OwnFiles();
  const google::protobuf::DescriptorPool& pool = *files.front()->pool();
  const std::string& symbol = request.has_all_extension_numbers_of_type()
                                  ? request.all_extension_numbers_of_type()
                                  : request.file_containing_symbol();
  const ProtoFile* const file = request.has_file_by_filename()
                                    ? pool.FindFileByName(request.file_by_filename())
                                    : pool.FindFileContainingSymbol(symbol);
  return std::ranges::find(files, file) != files.end() ? file : nullptr;
}

void AddWithImports(const ProtoFile& file, standard::ReflectionResponse::Files& files) {
  google::protobuf::FileDescriptorProto description;
  file.CopyTo(&description);
  file.CopyJsonNameTo(&description);
  files.add_descriptors(description.SerializeAsString());
  for (int i = 0; i < file.dependency_count(); ++i) AddWithImports(*file.dependency(i), files);
}

}  // namespace

standard::ReflectionResponse Reflect(const standard::ReflectionRequest& request) {
  standard::ReflectionResponse response;
  response.set_host(request.host());
  *response.mutable_request() = request;
  if (request.has_list_services()) {
    for (const ProtoFile* file : OwnFiles()) {
      for (int i = 0; i < file->service_count(); ++i) {
        response.mutable_services()->add_services()->set_name(
            std::string(file->service(i)->full_name()));
      }
    }
  } else if (const ProtoFile* const file = FileFor(request); file == nullptr) {
    response.mutable_error()->set_code(static_cast<int>(absl::StatusCode::kNotFound));
    response.mutable_error()->set_message("qs has no such file or symbol");
  } else if (request.has_all_extension_numbers_of_type()) {
    response.mutable_extensions()->set_type(request.all_extension_numbers_of_type());
  } else {
    AddWithImports(*file, *response.mutable_files());
  }
  return response;
}

}  // namespace qs::internal
