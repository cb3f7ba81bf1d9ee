// HTTP/1.1 on a listener's connections. It knows nothing of routes.
#pragma once

#include <cstddef>
#include <functional>

#include "http/message.h"
#include "net/session.h"

namespace qs::program {

// Room for the largest value in base64.
inline constexpr size_t kMaxRequestBodyBytes = size_t{32} << 20;

// These run on the listener's only thread, so they must not block.
struct HttpHandlers {
  HttpHandler handle;
  // Tried first. It returns true if it has filled in the response, whose buffers are reused.
  std::function<bool(const HttpRequest&, HttpResponse&)> try_answer = {};
  // Sees a PUT, DELETE or POST before its body is read, and returns false with a response to refuse
  // it. Without this, only GET and HEAD are taken.
  std::function<bool(const HttpRequest&, HttpResponse&)> admit_write = {};
};

// For one listener.
SessionFactory HttpSessions(HttpHandlers handlers);

}  // namespace qs::program
