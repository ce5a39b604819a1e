cmake_minimum_required(VERSION 3.18)
project(specphase LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

# Ask the compiler, since the host's processor says nothing about a cross build.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" TARGET_IS_X86_64)
if(TARGET_IS_X86_64)
  # Every path is built, whatever this processor runs. AVX-512 BF16 is the newest thing that one needs.
  # Clang 10 takes the flag, but crashes on the code.
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mavx512bf16 COMPILER_HAS_AVX512_BF16)
  if(NOT COMPILER_HAS_AVX512_BF16
      OR (CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11))
    unset(COMPILER_HAS_AVX512_BF16 CACHE)
    message(FATAL_ERROR
      "specphase needs GCC 10 or Clang 11, or later, but ${CMAKE_CXX_COMPILER} is "
      "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}. "
      "Install a newer one and name it, as in `CXX=g++-10 pip install .`")
  endif()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(NATIVE executor/backends/cpu/native)
nanobind_add_module(_native NOMINSIZE NB_DOMAIN specphase
  ${NATIVE}/attention_layers.cpp
  ${NATIVE}/bindings.cpp
  ${NATIVE}/builder.cpp
  ${NATIVE}/cheap_head.cpp
  ${NATIVE}/experts.cpp
  ${NATIVE}/forward.cpp
  ${NATIVE}/ggml_types.cpp
  ${NATIVE}/instruction_sets.cpp
  ${NATIVE}/kv_pool.cpp
  ${NATIVE}/matrix.cpp
  ${NATIVE}/memory.cpp
  ${NATIVE}/packing.cpp
  ${NATIVE}/plan.cpp
  ${NATIVE}/probe.cpp
  ${NATIVE}/program.cpp
  ${NATIVE}/recurrent_layers.cpp
  ${NATIVE}/row_operations.cpp
  ${NATIVE}/sampler.cpp
  ${NATIVE}/state_pool.cpp
  ${NATIVE}/stripes.cpp
  ${NATIVE}/thread_pool.cpp
  ${NATIVE}/walk.cpp
  ${NATIVE}/simd/portable.cpp
  ${NATIVE}/simd/portable_recurrent.cpp
)
target_link_libraries(_native PRIVATE Threads::Threads)
# To keep the bits identical, the compiler must not fuse a multiply and an add in one loop and not in another.
target_compile_options(_native PRIVATE -ffp-contract=off -fno-fast-math -Wall -Wextra)

if(TARGET_IS_X86_64)
  set(AVX2 ${NATIVE}/simd/avx2.cpp ${NATIVE}/simd/avx2_recurrent.cpp)
  set(AVX512 ${NATIVE}/simd/avx512.cpp ${NATIVE}/simd/avx512_recurrent.cpp)
  target_sources(_native PRIVATE ${AVX2} ${AVX512})
  set_source_files_properties(${AVX2} PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(${AVX512} PROPERTIES COMPILE_OPTIONS
    "-mfma;-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mavx512bf16;-mavx512vnni")
endif()

install(TARGETS _native LIBRARY DESTINATION executor/backends/cpu)
