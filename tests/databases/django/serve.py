"""The shop as a site that knows nothing of shards. Each command says `ok` after a round, and exits at its first error.

migrate   makes the schema and an administrator
requests  signs tenants up and serves them, for ever
browse    lists, searches and deletes in the admin, from a database without tenants
alter     applies migrations
check     finds no id twice
"""

import random
import sys
import time
import uuid

import django
import settings as project
from django.conf import settings

settings.configure(
    **{name: value for name, value in vars(project).items() if name.isupper()},
    ALLOWED_HOSTS=["*"],
    ROOT_URLCONF=__name__,
    STATIC_URL="/static/",
    MIDDLEWARE=[
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
        "django.contrib.messages.middleware.MessageMiddleware",
    ],
    TEMPLATES=[
        {
            "BACKEND": "django.template.backends.django.DjangoTemplates",
            "APP_DIRS": True,
            "OPTIONS": {"context_processors": ["django.contrib.auth.context_processors.auth"]},
        }
    ],
)
django.setup()

from django.contrib import admin
from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection, migrations, models, transaction
from django.db.migrations.state import ProjectState
from django.test import Client
from django.urls import path
from shop.models import Product, Tag, Tenant


class Plan(models.Model):
    name = models.SlugField(unique=True)
    sign_ups = models.IntegerField(default=0)

    class Meta:
        app_label = "shop"


@admin.register(Product)
class ProductAdmin(admin.ModelAdmin):
    list_display = ["name", "tenant", "stock"]
    list_filter = ["name", "tenant", "tags__name"]
    search_fields = ["name", "tenant__name", "tags__name"]
    list_per_page = 10
    show_facets = admin.ShowFacets.ALWAYS


admin.site.register([Tenant, Tag, Plan])
urlpatterns = [path("admin/", admin.site.urls)]


def migrate() -> None:
    call_command("migrate", run_syncdb=True, verbosity=0)
    User.objects.create_superuser("admin", password="secret")
    Plan.objects.create(name="free")


@transaction.atomic
def sign_up() -> Tenant:
    tenant = Tenant.objects.create(name="new")
    User.objects.create_user(uuid.uuid4().hex, password="secret")
    Plan.objects.filter(name="free").update(sign_ups=models.F("sign_ups") + 1)
    tags = Tag.objects.bulk_create(Tag(tenant=tenant, name=name) for name in ("new", "sale"))
    for name in ("bread", "apples"):
        Product.objects.create(tenant=tenant, name=name, stock=3).tags.set(tags)
    return tenant


def shop(tenant: Tenant) -> None:
    products = tenant.product_set.order_by("name")
    assert [product.name for product in products] == ["apples", "bread"]
    with transaction.atomic():
        product = products.select_for_update().first()
        product.stock += 1
        product.save()
    assert Product.objects.select_related("tenant").get(pk=product.pk).stock == product.stock
    assert products.aggregate(most=models.Max("stock"))["most"] == product.stock
    assert {tag.name for tag in product.tags.all()} == {"new", "sale"}
    Product.objects.create(tenant=tenant, name="passing").delete()


def administer(tenant: Tenant) -> None:
    browser, page = Client(), f"/admin/shop/tenant/{tenant.pk}/change/"
    assert browser.post("/admin/login/", {"username": "admin", "password": "secret"}).status_code == 302
    assert browser.post(page, {"name": "renamed"}).status_code == 302
    assert "renamed" in browser.get(page).text
    assert "1 plan" in browser.get("/admin/shop/plan/").text
    assert f"{Tenant.objects.count()} tenant" in browser.get("/admin/shop/tenant/").text
    assert "\n2 products" in browser.get(f"/admin/shop/product/?q=sale&tenant__id__exact={tenant.pk}").text
    assert browser.post("/admin/logout/").status_code == 200


def requests() -> None:
    tenants = []
    while True:
        tenants.append(sign_up())
        shop(random.choice(tenants))
        administer(random.choice(tenants))
        print("ok", flush=True)
        time.sleep(0.3)


def browse() -> None:
    tenants, browser = [sign_up() for _ in range(12)], Client()
    browser.force_login(User.objects.get(username="admin"))
    for stock, product in enumerate(Product.objects.order_by("tenant", "name")):
        Product.objects.filter(pk=product.pk).update(stock=stock)

    def listed(query: str) -> tuple[int, list[int]]:
        found = browser.get(f"/admin/shop/product/?{query}").context_data["cl"]
        return found.result_count, [product.stock for product in found.result_list]

    assert listed("o=3&p=2") == (24, list(range(10, 20)))
    assert listed("o=-3&q=bread") == (12, list(range(23, 3, -2)))
    assert listed("o=3&q=sale+apples&tags__name=new") == (12, list(range(0, 20, 2)))
    assert "bread (12)" in browser.get("/admin/shop/product/").text

    chosen = {"action": "delete_selected", "_selected_action": [tenant.pk for tenant in tenants[:5]]}
    assert "Products: 10" in browser.post("/admin/shop/tenant/", chosen).text
    assert browser.post("/admin/shop/tenant/", chosen | {"post": "yes"}).status_code == 302
    last = Product.objects.latest("stock")
    assert browser.post(f"/admin/shop/product/{last.pk}/delete/", {"post": "yes"}).status_code == 302
    assert listed("o=-3") == (13, list(range(22, 12, -1)))
    assert Product.tags.through.objects.count() == 26


def alter() -> None:
    review_fields = [
        ("id", models.BigAutoField(primary_key=True)),
        ("tenant", models.ForeignKey("shop.Tenant", models.CASCADE)),
        ("author", models.ForeignKey("auth.User", models.CASCADE)),
    ]
    state = ProjectState.from_apps(django.apps.apps)
    # In one transaction these would lock tables in another order than a sign-up does, and deadlock on any server.
    for operation in [
        migrations.AddField("product", "price", models.IntegerField(db_default=1)),
        migrations.AddIndex("product", models.Index(fields=["tenant", "price"], name="by_price")),
        migrations.CreateModel("Review", review_fields),
    ]:
        migration = migrations.Migration("reviews", "shop")
        migration.operations = [operation]
        with connection.schema_editor() as editor:
            state = migration.apply(state, editor)
    review = state.apps.get_model("shop", "Review")
    reviews = review.objects.bulk_create(review(tenant_id=it.pk, author_id=1) for it in Tenant.objects.all())
    assert len({it.pk for it in reviews}) == len(reviews)


def check() -> None:
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        sign_ups = Plan.objects.get().sign_ups
        for model, each in [(Tenant, 1), (Tag, 2), (Product.tags.through, 4)]:
            ids = list(model.objects.values_list("pk", flat=True))
            assert len(ids) == len(set(ids)) == each * sign_ups, model


{"migrate": migrate, "requests": requests, "browse": browse, "alter": alter, "check": check}[sys.argv[1]]()
print("ok", flush=True)
