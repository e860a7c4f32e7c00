@echo off
rem Copies the plugin and its settings among llama.cpp's libraries: install.cmd [FOLDER]
rem With no folder, they are Ollama's. Settings that are there already stay.
setlocal DisableDelayedExpansion
set "status=1"
set "target=%~f1"
if not "%~1"=="" goto check

set "app="
for %%P in (ollama.exe) do set "app=%%~dp$PATH:P"
if not defined app set "app=%LOCALAPPDATA%\Programs\Ollama\"
set "target=%app%lib\ollama"
if not exist "%target%" if exist "%app%..\lib\ollama" set "target=%app%..\lib\ollama"

:check
if /i "%PROCESSOR_ARCHITECTURE%"=="ARM64" goto arm
if not exist "%target%\ggml-cpu-x64.dll" goto missing
if not exist "%target%\*llama*.dll" goto missing

copy /y "%~dp0ggml-cpu-tightkv.dll" "%target%\ggml-cpu-tightkv.dll" >nul
if errorlevel 1 goto refused
if not exist "%target%\tightkv.conf" copy "%~dp0tightkv.conf" "%target%\tightkv.conf" >nul
if errorlevel 1 goto refused
echo Installed. The settings are in "%target%\tightkv.conf". Install again after each upgrade.
set "status=0"
goto end

:arm
echo This plugin is for x86-64, and this Windows is for Arm. Use the Linux archive for Arm, under WSL.
goto end

:missing
echo "%target%" lacks llama.dll or ggml-cpu-x64.dll. Name the folder of one of llama.cpp's own archives, or get Ollama 0.30 or later.
goto end

:refused
echo Cannot copy to "%target%". Unpack the whole archive and quit the host, or run this as an administrator.

:end
rem A window that a double click has opened would close at once.
if "%~1"=="" pause
exit /b %status%
