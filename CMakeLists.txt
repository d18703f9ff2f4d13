cmake_minimum_required(VERSION 3.24)
project(hvd_dgc CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(OpenMP REQUIRED)

# Replicas must get the same bits from every build, so the compiler may not fuse or reorder
# arithmetic. The other two flags change no value, and let square roots and selects vectorise.
function(add_cpu_kernels name)
  add_library(dgc_${name} SHARED hvd_dgc/native/cpu/kernels.cc)
  target_compile_options(dgc_${name} PRIVATE
    -Wall -Wextra -ffp-contract=off -fno-math-errno -fno-trapping-math ${ARGN})
  target_link_libraries(dgc_${name} PRIVATE OpenMP::OpenMP_CXX)
endfunction()

add_cpu_kernels(generic)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_kernels(avx2 -mavx2 -mfma -mtune=skylake)
  add_cpu_kernels(avx512 -mavx512bw -mavx512dq -mavx512vl -mfma -mtune=skylake-avx512
                  -mprefer-vector-width=512)
endif()

if(CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
  add_library(dgc_cuda SHARED cuda/kernels.cu)
  set_target_properties(dgc_cuda PROPERTIES
    CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden CUDA_RUNTIME_LIBRARY Static)
  target_compile_options(dgc_cuda PRIVATE --fmad=false --threads=0 -lineinfo)
endif()
