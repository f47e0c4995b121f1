#pragma once

#include <string>

namespace faithsum::cuda {

// The toolkit and the architectures that this build was compiled for, such as "13.0 (sm_80, sm_90)".
std::string build_info();

}  // namespace faithsum::cuda
