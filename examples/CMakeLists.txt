# cmake -S examples -B build -Dedgerun_DIR="$(edgerun config --cmake-dir)" && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(edgerun_examples C CXX)

find_package(edgerun 0.1 REQUIRED)

add_executable(minimal minimal.c)
target_link_libraries(minimal PRIVATE edgerun::edgerun)

add_executable(sensor_loop sensor_loop.cpp)
target_compile_features(sensor_loop PRIVATE cxx_std_17)
target_link_libraries(sensor_loop PRIVATE edgerun::edgerun)
