// A host that knows nothing of qs. Usage: qs_load_plugin PLUGIN keep|unload
#include <dlfcn.h>

#include <cstdio>
#include <string_view>

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  for (int round = 0; round < 2; ++round) {
    void* const plugin = dlopen(argv[1], RTLD_NOW);
    if (plugin == nullptr) {
      std::fputs(dlerror(), stderr);  // NOLINT(concurrency-mt-unsafe): it is per thread in glibc.
      return 1;
    }
    if (!reinterpret_cast<bool (*)()>(dlsym(plugin, "UsePlugin"))()) return 1;
    if (std::string_view(argv[2]) == "unload") dlclose(plugin);
  }
  return 0;
}
