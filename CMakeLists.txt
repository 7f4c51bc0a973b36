cmake_minimum_required(VERSION 3.26)
# Windows has no compiler of its own, and Visual Studio's cannot compile the kernels.
if(CMAKE_HOST_WIN32 AND NOT DEFINED ENV{CXX} AND NOT CMAKE_CXX_COMPILER AND NOT CMAKE_TOOLCHAIN_FILE)
  set(CMAKE_TOOLCHAIN_FILE ${CMAKE_CURRENT_LIST_DIR}/native/zig.cmake)
endif()
project(nspeed LANGUAGES CXX)

include(native/core.cmake)

# scikit-build-core names the stable ABI's component where it will tag the wheel for that ABI.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native STABLE_ABI NB_SUPPRESS_WARNINGS native/bindings/module.cpp native/bindings/operands.cpp
                    native/bindings/ops.cpp native/bindings/quantizer.cpp native/bindings/ranks.cpp)
# None of this code is hot, and most of its time would go to reading the same headers for each file.
get_target_property(nanobind_library _native LINK_LIBRARIES)
set_target_properties(_native ${nanobind_library} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(${nanobind_library} PRIVATE $<$<CONFIG:Release>:-Os>)
target_link_libraries(_native PRIVATE core)
if(ZIG AND APPLE)  # That linker makes no bundles, and cannot read nanobind's list of the symbols that Python supplies.
  set(CMAKE_SHARED_MODULE_CREATE_CXX_FLAGS -shared)
  set_target_properties(_native PROPERTIES LINK_OPTIONS "LINKER:-undefined,dynamic_lookup,-dead_strip")
endif()
install(TARGETS _native LIBRARY DESTINATION nspeed)
