#pragma once

#include <kvpress/core/hub.hpp>
#include <kvpress/core/version.hpp>
#include <kvpress/engine/engine.hpp>
#include <kvpress/model/devices.hpp>
#include <kvpress/pipeline/conversation.hpp>
#include <kvpress/pipeline/pipeline.hpp>
#include <kvpress/press/plugin.hpp>
#include <kvpress/press/scorer_press.hpp>
#include <kvpress/presses/builtin.hpp>
#include <kvpress/reasoning/teacher_student.hpp>
#include <kvpress/session/contract.hpp>
#include <kvpress/session/step.hpp>
#include <kvpress/text/text_file.hpp>
