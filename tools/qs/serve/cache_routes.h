// The HTTP API of an archive's cache: /v1/archive/CURRENT and /v1/archive/OBJECT.
#pragma once

#include <memory>
#include <string>
#include <utility>

#include "http/message.h"
#include "qs/archive_cache.h"
#include "qs/security.h"
#include "serve/data_routes.h"
#include "util/worker_pool.h"

namespace qs::program {

class CacheRoutes {
 public:
  // `cache`, which is of the archive at `url`, must outlive this, and what `observer` uses must
  // outlive the cache.
  CacheRoutes(ArchiveCache& cache, std::string url, std::unique_ptr<AccessPolicy> access,
              RequestObserver observer)
      : cache_(cache),
        url_(std::move(url)),
        access_(std::move(access)),
        observer_(std::move(observer)) {}

  // An HttpHandler.
  void Handle(const HttpRequest& request, HttpResponder respond);

 private:
  absl::Status Route(const HttpRequest& request, const HttpResponder& respond);
  absl::Status Current(const std::string& database, const HttpRequest& request,
                       const HttpResponder& respond);
  absl::Status Object(ArchiveCache::Read read, const HttpRequest& request,
                      const HttpResponder& respond);

  ArchiveCache& cache_;
  const std::string url_;
  const std::unique_ptr<AccessPolicy> access_;
  const RequestObserver observer_;
  WorkerPool readers_{8};  // They read the disk, and never wait for the bucket.
};

}  // namespace qs::program
