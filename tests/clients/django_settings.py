"""For Django's own test suite. libpq's variables name the server."""

SECRET_KEY = "only for tests"
DATABASES = {name: {"ENGINE": "django.db.backends.postgresql", "NAME": name} for name in ("default", "other")}
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
USE_TZ = False
