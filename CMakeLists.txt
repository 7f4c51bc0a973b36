cmake_minimum_required(VERSION 3.22)
project(nspeed LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

include(native/core.cmake)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS native/bindings/module.cpp
                    native/bindings/operands.cpp native/bindings/ops.cpp native/bindings/quantizer.cpp
                    native/bindings/ranks.cpp)
target_link_libraries(_native PRIVATE core)
install(TARGETS _native LIBRARY DESTINATION nspeed)
