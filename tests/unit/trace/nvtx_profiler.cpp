// A minimal profiler. NVTX loads it as it would load Nsight's, and it prints each range that ends.

#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include <cstdio>
#include <string>
#include <vector>

namespace {

std::string domain_name;
std::vector<std::string> ranges;

nvtxDomainHandle_t create_domain(const char* name) {
  domain_name = name;
  return nullptr;
}

nvtxRangeId_t start_range(nvtxDomainHandle_t /*domain*/, const nvtxEventAttributes_t* attributes) {
  ranges.emplace_back(attributes->message.ascii);
  return ranges.size() - 1;
}

void end_range(nvtxDomainHandle_t /*domain*/, nvtxRangeId_t id) {
  std::fprintf(stderr, "%s: %s;", domain_name.c_str(), ranges.at(id).c_str());
}

}  // namespace

extern "C" [[gnu::visibility("default")]] int InitializeInjectionNvtx2(
    NvtxGetExportTableFunc_t get_table) {
  const auto* callbacks =
      static_cast<const NvtxExportTableCallbacks*>(get_table(NVTX_ETID_CALLBACKS));
  NvtxFunctionTable table = nullptr;
  unsigned int size = 0;
  if (callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size) == 0) return 0;
  *table[NVTX_CBID_CORE2_DomainCreateA] = reinterpret_cast<NvtxFunctionPointer>(create_domain);
  *table[NVTX_CBID_CORE2_DomainRangeStartEx] = reinterpret_cast<NvtxFunctionPointer>(start_range);
  *table[NVTX_CBID_CORE2_DomainRangeEnd] = reinterpret_cast<NvtxFunctionPointer>(end_range);
  return 1;
}
