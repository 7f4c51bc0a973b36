cmake_minimum_required(VERSION 3.22)
project(check_kernels LANGUAGES CXX)

include(../../native/core.cmake)

add_library(amx_model OBJECT ../../native/kernel_sets/amx.cpp ../../native/kernel_sets/kernels.cpp)
target_compile_definitions(amx_model PRIVATE NS_ISA=amx_model NS_BASE=scalar NS_ISA_HEADER="amx_model.h" "NS_TABLES=X(amx)")
target_include_directories(amx_model PRIVATE .)
target_link_libraries(amx_model PRIVATE settings)

add_executable(check_kernels check_kernels.cpp)
target_link_libraries(check_kernels PRIVATE amx_model core)
