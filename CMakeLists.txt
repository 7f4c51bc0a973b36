cmake_minimum_required(VERSION 3.22)
project(nspeed LANGUAGES CXX)

option(NSPEED_WERROR "Treat compiler warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

add_library(settings INTERFACE)
target_include_directories(settings INTERFACE native ${CMAKE_CURRENT_BINARY_DIR})
# The compiler may not fuse a multiply and an add on its own: it would do so in one tile shape and not in another.
target_compile_options(settings INTERFACE -ffp-contract=off -fno-math-errno -Wall -Wextra
                                          $<$<BOOL:${NSPEED_WERROR}>:-Werror>)

nanobind_add_module(
  _native NOMINSIZE NB_SUPPRESS_WARNINGS
  native/dispatch.cpp
  native/executor.cpp
  native/kv_cache.cpp
  native/module.cpp
  native/ops/attention.cpp
  native/ops/matmul.cpp
  native/ops/rowwise.cpp
  native/pool.cpp
  native/probe.cpp
  native/retile.cpp
  native/system.cpp
  native/weight.cpp)
target_link_libraries(_native PRIVATE settings Threads::Threads)

# Compiles the kernels over one vector layer, with the flags that follow. Call it for the best one first.
function(add_kernels isa layer)
  add_library(kernels_${isa} OBJECT native/kernels/table.cpp)
  target_compile_definitions(kernels_${isa} PRIVATE NS_ISA=${isa} NS_ISA_HEADER="isa/${layer}.h")
  target_compile_options(kernels_${isa} PRIVATE ${ARGN})
  target_link_libraries(kernels_${isa} PRIVATE settings)
  target_link_libraries(_native PRIVATE kernels_${isa})
  set(isas "${isas} X(${isa})" PARENT_SCOPE)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx512_vnni avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  add_kernels(avx2 avx2 ${avx2})
endif()
add_kernels(scalar scalar)
file(CONFIGURE OUTPUT compiled_isas.h CONTENT "#define NS_COMPILED_ISAS(X)${isas}\n")

install(TARGETS _native LIBRARY DESTINATION nspeed)
