cmake_minimum_required(VERSION 3.18)
project(specphase LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(NATIVE executor/backends/cpu/native)
nanobind_add_module(_native NOMINSIZE NB_DOMAIN specphase
  ${NATIVE}/bindings.cpp
  ${NATIVE}/experts.cpp
  ${NATIVE}/forward.cpp
  ${NATIVE}/instruction_sets.cpp
  ${NATIVE}/kv_pool.cpp
  ${NATIVE}/matrix.cpp
  ${NATIVE}/memory.cpp
  ${NATIVE}/plan.cpp
  ${NATIVE}/probe.cpp
  ${NATIVE}/program.cpp
  ${NATIVE}/sampler.cpp
  ${NATIVE}/thread_pool.cpp
  ${NATIVE}/simd/portable.cpp
)
target_link_libraries(_native PRIVATE Threads::Threads)
# Bit identity: the compiler must not fuse a multiply and an add in one loop and not in another.
target_compile_options(_native PRIVATE -ffp-contract=off -fno-fast-math -Wall -Wextra)

# Ask the compiler, since the host's processor says nothing about a cross build.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" TARGET_IS_X86_64)
if(TARGET_IS_X86_64)
  target_sources(_native PRIVATE ${NATIVE}/simd/avx2.cpp ${NATIVE}/simd/avx512.cpp)
  set_source_files_properties(${NATIVE}/simd/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma")
  set_source_files_properties(${NATIVE}/simd/avx512.cpp PROPERTIES COMPILE_OPTIONS
    "-mfma;-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mavx512bf16;-mavx512vnni")
endif()

install(TARGETS _native LIBRARY DESTINATION executor/backends/cpu)
