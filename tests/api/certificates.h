// A certificate authority that lives for one test.
#pragma once

#include <memory>
#include <string>

#include "qs/security.h"
#include "tests/support/files.h"

namespace qs::test {

class Authority {
 public:
  Authority();
  ~Authority();

  std::string ca_file() const { return dir_ / "ca.pem"; }

  // Signs a new key, and returns options with `cert_file` and `key_file` set. `alternative_names`
  // is empty or as OpenSSL spells them: "DNS:a.test,IP:127.0.0.1".
  TlsOptions Issue(const std::string& common_name, const std::string& alternative_names = "",
                   bool expired = false);

 private:
  struct Identity;

  TempDir dir_;
  std::unique_ptr<Identity> identity_;
  int issued_ = 0;
};

}  // namespace qs::test
