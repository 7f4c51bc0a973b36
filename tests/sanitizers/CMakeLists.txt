# The native module with a sanitizer, built for a short compile time. run.sh uses it.
cmake_minimum_required(VERSION 3.22)
project(nspeed_sanitized LANGUAGES CXX)

set(SANITIZER address CACHE STRING "address, which includes UBSan, or thread")
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

include(../../native/core.cmake)

if(SANITIZER STREQUAL "address")
  set(sanitize -fsanitize=address,undefined -fno-sanitize-recover=all)
  # The kernels have so many accesses that these checks, and optimising, would triple their compile time.
  set(lean -fno-sanitize=null,alignment,pointer-overflow,object-size,vptr -fno-sanitize-address-use-after-scope
           --param=asan-instrumentation-with-call-threshold=0)
  target_compile_definitions(settings INTERFACE NS_FENCES _GLIBCXX_ASSERTIONS)
else()
  set(sanitize -fsanitize=${SANITIZER})
endif()
set(is_core "$<STREQUAL:$<TARGET_PROPERTY:NAME>,core>")
set(level "$<${is_core}:-Og>" "$<$<NOT:${is_core}>:-O0;${lean}>")
# Forced inlining is what makes the kernels slow to compile. The intrinsics spell it in another way, and keep it.
target_compile_options(settings INTERFACE ${sanitize} "${level}" -Dalways_inline=unused -fno-omit-frame-pointer -w)

file(GLOB bindings CONFIGURE_DEPENDS ${native}/bindings/*.cpp)
nanobind_add_module(_native NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS ${bindings})
set_target_properties(_native nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(_native PRIVATE core)
target_link_options(_native PRIVATE ${sanitize})
